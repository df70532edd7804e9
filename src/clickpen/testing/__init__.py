"""For testing machines and agents. docs/testing.md and docs/explorer.md describe these."""

from clickpen.testing.clock import VirtualTimeLoop, run_virtual
from clickpen.testing.crashes import crash_test
from clickpen.testing.driver import Driver, Situation
from clickpen.testing.explorer import explore
from clickpen.testing.recording import recorded
from clickpen.testing.report import Finding, Report
from clickpen.testing.saved import replay_run, save_run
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
    "crash_test",
    "explore",
    "recorded",
    "replay_run",
    "run_virtual",
    "save_run",
]
