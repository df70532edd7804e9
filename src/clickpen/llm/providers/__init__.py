"""Models behind a server. Only `endpoint` touches an SDK, and it is imported at first use."""
