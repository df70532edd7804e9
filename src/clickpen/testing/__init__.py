"""For testing machines and agents. docs/testing.md describes these, and the pytest plugin."""

from clickpen.testing.clock import VirtualTimeLoop, run_virtual
from clickpen.testing.crashes import crash_test
from clickpen.testing.recording import recorded
from clickpen.testing.saved import replay_run, save_run
from clickpen.testing.scripted import ScriptedModel, calls

__all__ = [
    "ScriptedModel",
    "VirtualTimeLoop",
    "calls",
    "crash_test",
    "recorded",
    "replay_run",
    "run_virtual",
    "save_run",
]
