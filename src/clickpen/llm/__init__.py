"""The chain of messages, the models that extend it, and the tools that they call."""
