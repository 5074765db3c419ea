"""Results that are shared between runs."""
