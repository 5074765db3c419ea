"""`create_deep_agent`, and the middleware that it is made of."""
