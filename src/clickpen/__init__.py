"""LLM agents as state machines."""
