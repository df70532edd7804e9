"""For testing machines and agents: the explorer, a scripted model, and a clock that jumps."""

from clickpen.testing.clock import VirtualTimeLoop, run_virtual
from clickpen.testing.driver import Driver, Situation
from clickpen.testing.explorer import explore
from clickpen.testing.report import Finding, Report
from clickpen.testing.scenario import Scenario
from clickpen.testing.scripted import ScriptedModel, calls

__all__ = [
    "Driver",
    "Finding",
    "Report",
    "Scenario",
    "ScriptedModel",
    "Situation",
    "VirtualTimeLoop",
    "calls",
    "explore",
    "run_virtual",
]
