"""For testing machines and agents: a model that follows a script, and a clock that jumps."""

from clickpen.testing.clock import VirtualTimeLoop, run_virtual
from clickpen.testing.scripted import ScriptedModel, calls

__all__ = ["ScriptedModel", "VirtualTimeLoop", "calls", "run_virtual"]
