"""Tools for testing machines and agents. See docs/testing.md and docs/explorer.md."""

from clickpen.testing.clock import VirtualTimeLoop, run_virtual
from clickpen.testing.crashes import crash_test
from clickpen.testing.driver import Driver, Situation
from clickpen.testing.explorer.explore import explore
from clickpen.testing.explorer.report import Finding, Report
from clickpen.testing.explorer.scenario import Scenario
from clickpen.testing.recording import recorded
from clickpen.testing.replay import replay_run, save_run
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
