"""OpenTelemetry spans for runs and steps."""
