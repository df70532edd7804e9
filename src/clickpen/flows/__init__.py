"""Agents, written as machines. Each is one file that can be copied and changed."""
