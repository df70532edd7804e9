"""Tools for testing machines and agents. See docs/testing.md and docs/explorer.md."""

from typing import TYPE_CHECKING

from clickpen.lazy import lazy_exports

if TYPE_CHECKING:
    from clickpen.testing.clock import VirtualTimeLoop, run_virtual
    from clickpen.testing.crashes import crash_test
    from clickpen.testing.driver import Driver, Situation
    from clickpen.testing.explorer.explore import explore
    from clickpen.testing.explorer.report import Finding, Report
    from clickpen.testing.explorer.scenario import Scenario
    from clickpen.testing.recording import recorded
    from clickpen.testing.replay import replay_run, save_run
    from clickpen.testing.scripted import ScriptedModel, calls
else:
    _EXPORTS = {
        ".clock": "VirtualTimeLoop run_virtual",
        ".crashes": "crash_test",
        ".driver": "Driver Situation",
        ".explorer.explore": "explore",
        ".explorer.report": "Finding Report",
        ".explorer.scenario": "Scenario",
        ".recording": "recorded",
        ".replay": "replay_run save_run",
        ".scripted": "ScriptedModel calls",
    }
    __getattr__ = lazy_exports(__name__, _EXPORTS)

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


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
