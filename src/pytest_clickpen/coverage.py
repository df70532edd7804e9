"""`--clickpen-cov`. Every pytest process counts, and the controller merges and reports."""

from __future__ import annotations

import math
from contextlib import ExitStack
from typing import Any

import pytest

from clickpen.testing.coverage import SessionCoverage

_COMPLETED = (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED)


class CoverageReport:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._modules: list[str] = config.option.clickpen_cov
        self._fail_under: float | None = config.option.clickpen_cov_fail_under
        if not self._modules:
            raise pytest.UsageError("--clickpen-cov-fail-under needs --clickpen-cov=MODULE")
        if self._fail_under is not None and not 0 <= self._fail_under <= 100:
            raise pytest.UsageError("--clickpen-cov-fail-under is a percentage, from 0 to 100")
        for name in self._modules:
            if name.endswith(".py") or not all(map(str.isidentifier, name.split("."))):
                raise pytest.UsageError(
                    f"--clickpen-cov takes a module, such as shop.agents, not {name!r}"
                )
        self._coverage = SessionCoverage(self._modules)
        self._failure = ""
        self._tests_ran = False
        stack = ExitStack()
        stack.enter_context(self._coverage.counting())
        config.add_cleanup(stack.close)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        """Merge the counts of an xdist worker that has ended. A crashed worker has no output."""
        self._coverage.merge(getattr(node, "workeroutput", {}).get("clickpen-cov", {}))

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        self._coverage.add_unused()
        if (output := getattr(self._config, "workeroutput", None)) is not None:
            output["clickpen-cov"] = self._coverage.counts
            return
        self._tests_ran = not self._config.option.collectonly and session.exitstatus in _COMPLETED
        names = [f"{name}." for name in self._coverage.counts]
        if empty := [m for m in self._modules if not any(n.startswith(f"{m}.") for n in names)]:
            self._failure = f"the tests imported no machine from {', '.join(empty)}: check the name"
        elif self._fail_under is not None and self._coverage.percent < self._fail_under:
            self._failure = f"{self._percent_text} is under the required {self._fail_under:g}%"
        if self._tests_ran and self._failure:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if not self._tests_ran:
            return
        terminalreporter.section("clickpen: states and edges")
        if self._coverage.counts:
            for line in [*self._coverage.table(), f"Reached: {self._percent_text}"]:
                terminalreporter.line(line)
        if self._failure:
            terminalreporter.line(f"FAILED: {self._failure}", red=True, bold=True)

    @property
    def _percent_text(self) -> str:
        return f"{math.floor(self._coverage.percent * 10) / 10:g}%"  # Rounded down: 100% means all.
