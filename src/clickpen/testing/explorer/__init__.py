"""The explorer, which searches every ordering of what can happen to a run."""
