"""`--clickpen-cov`: counting in each process, and the report in the one that leads."""

from __future__ import annotations

import math
from contextlib import ExitStack
from typing import Any

import pytest

from clickpen.testing.census import Census


class CoverageReport:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._modules: list[str] = config.option.clickpen_cov
        self._least: float | None = config.option.clickpen_cov_fail_under
        if not self._modules:
            raise pytest.UsageError("--clickpen-cov-fail-under needs --clickpen-cov=MODULE")
        if self._least is not None and not 0 <= self._least <= 100:
            raise pytest.UsageError("--clickpen-cov-fail-under is a percentage, from 0 to 100")
        for name in self._modules:
            if name.endswith(".py") or not all(map(str.isidentifier, name.split("."))):
                raise pytest.UsageError(
                    f"--clickpen-cov takes a module, such as shop.agents, not {name!r}"
                )
        self._census = Census(self._modules)
        self._failure = ""
        self._ran = False
        undo = ExitStack()
        undo.enter_context(self._census.counting())
        config.add_cleanup(undo.close)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        """xdist's: a worker has ended. One that crashed has no output."""
        self._census.merge(getattr(node, "workeroutput", {}).get("clickpen-cov", {}))

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        self._census.add_the_unused()
        if (output := getattr(self._config, "workeroutput", None)) is not None:
            output["clickpen-cov"] = self._census.counts
            return
        self._ran = not self._config.option.collectonly and session.exitstatus in _RAN
        counted = [f"{name}." for name in self._census.counts]
        if empty := [m for m in self._modules if not any(c.startswith(f"{m}.") for c in counted)]:
            self._failure = f"the tests imported no machine from {', '.join(empty)}: check the name"
        elif self._least is not None and self._census.percent < self._least:
            self._failure = f"{self._share} is under the required {self._least:g}%"
        if self._ran and self._failure:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if not self._ran:
            return
        terminalreporter.section("clickpen: states and edges")
        for line in (
            [*self._census.table(), f"Reached: {self._share}"] if self._census.counts else ()
        ):
            terminalreporter.line(line)
        if self._failure:
            terminalreporter.line(f"FAILED: {self._failure}", red=True, bold=True)

    @property
    def _share(self) -> str:
        return f"{math.floor(self._census.percent * 10) / 10:g}%"  # so that 100 means all


_RAN = (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED)
