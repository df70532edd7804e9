"""Models behind a server. Only `transport` uses an SDK, and it is imported at the first request."""
