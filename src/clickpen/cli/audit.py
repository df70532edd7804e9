"""`clickpen audit`: prints each breach as it is found, and then a count for each rule."""

import io
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import reduce
from operator import or_
from pathlib import Path
from typing import Any, TextIO

from clickpen.audit.auditor import Auditor, Finding, Unaudited
from clickpen.audit.log import audit_log
from clickpen.cli.loading import load_rules, read_value
from clickpen.cli.options import Location
from clickpen.cli.output import CommandResult, WrongUsage, notice, one_line, wrong_usage
from clickpen.core.typecheck import alternatives

_MAX_REASON_CHARS = 500


class AuditPrinter:
    """Prints to `out`. With none, it keeps the breaches for --json."""

    def __init__(self, auditor: Auditor, out: TextIO | None, is_log: bool) -> None:
        self._auditor, self._out, self._is_log = auditor, out, is_log
        self._breaches: list[dict[str, Any]] = []
        self._unread = self._failed = 0
        self.print: Callable[[str], object] = lambda line: out and out.write(f"{line}\n")

    def add(self, finding: Finding) -> None:
        if isinstance(finding, Unaudited):
            self._unread += 1
            return notice(f"{finding.where} is not audited: {finding.why}")
        id, number, verdict = finding
        self._failed += verdict.action == "error"
        unit = "message" if self._is_log else "step"
        what = "the rule failed: " if verdict.action == "error" else ""
        what = "not approved: " if verdict.action == "ask" else what
        line = (
            f"{id}, {unit} {number}: {verdict.tool} breaks {verdict.rule}: {what}{verdict.reason}"
        )
        if self._out:
            self.print(one_line(line, _MAX_REASON_CHARS))
        else:
            self._breaches.append({"id": id, "message": number, "rule": verdict.rule})
            if verdict.action == "error":
                notice(one_line(line, _MAX_REASON_CHARS))

    def result(self) -> CommandResult:
        auditor = self._auditor
        names = list(dict.fromkeys(rule.name for rule in auditor.rules))
        width, total = max(map(len, names)), auditor.breaches.total()
        lines = [""] if total else []
        for name in names:
            judged = _count(auditor.judged[name], "call")
            lines.append(f"{name:<{width}}  {auditor.breaches[name]:>6,} in {judged}")
        read = _count(auditor.histories, "conversation" if self._is_log else "run")
        breaches = _count(total, "breach", "breaches")
        lines.append(f"{breaches} in {read}, with {_count(auditor.calls, 'call')} in all")
        problems = [f"{breaches} of the rules"] if total else []
        if self._failed:
            problems.append(f"in {self._failed:,} of them, the rule itself failed")
        if self._unread:
            problems.append(f"{_count(self._unread, 'part')} could not be audited")
        status: Any = "failed" if total else "done"
        return CommandResult(self._breaches, "\n".join(lines), status, "; ".join(problems) or None)


def audit_file(target: str, path: str, context: str | None, out: TextIO | None) -> CommandResult:
    auditor = _load(target)
    hints = [hint for rule in auditor.rules for hint in rule._injector.context_types]
    for rule in auditor.rules:
        if rule._injector.memory_types:
            raise WrongUsage(
                f"the rule {rule.name} takes Memory[...], which a log does not have: audit a "
                "store, or a list without this rule"
            )
    value = read_value(context, reduce(or_, alternatives(hints[0])), "--context") if hints else None
    report = AuditPrinter(auditor, out, is_log=True)
    try:
        file = Path(path).open("rb")  # noqa: SIM115
    except OSError as error:
        raise WrongUsage(f"cannot read {path}: {error.strerror}") from None
    with file:
        if file.peek(16).startswith(b"SQLite format 3"):
            raise WrongUsage(f"{path} is a store, not a log: write --store {path}")
        size = os.fstat(file.fileno()).st_size
        with _progress_bar(report, out, size or None) as advance:
            for finding in audit_log(auditor, io.BufferedReader(_Counted(file, advance)), value):
                report.add(finding)
    if not auditor.histories:
        raise WrongUsage(f"{path} has no conversation in the form of Chat Completions")
    return report.result()


def audit_store(
    target: str, location: Location, machine: str | None, out: TextIO | None
) -> CommandResult:
    from clickpen.audit.stored import StoreAudit, list_runs
    from clickpen.cli.stores import with_store
    from clickpen.store import Store

    async def read(store: Store) -> None:
        ids, audit = await list_runs(store, machine), StoreAudit(auditor, store)
        if machine and not ids:
            raise WrongUsage(f"no run is stored as {machine}: `clickpen runs` shows the names")
        with _progress_bar(report, out, len(ids)) as advance:
            for id in ids:
                async for finding in audit.findings(id):
                    report.add(finding)
                advance(1)

    auditor = _load(target)
    report = AuditPrinter(auditor, out, is_log=False)
    with_store(location, read)
    return report.result()


def _load(target: str) -> Auditor:
    with wrong_usage(TypeError, ValueError):
        auditor = Auditor(load_rules(target, {}))
    if not auditor.rules:
        raise WrongUsage(f"{target} has no rules")
    return auditor


class _Counted(io.RawIOBase):
    """A file that reports how many bytes are read from it."""

    def __init__(self, file: io.BufferedReader, advance: Callable[[int], object]) -> None:
        self._file, self._advance = file, advance

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._advance(count := self._file.readinto(buffer))
        return count


@contextmanager
def _progress_bar(
    report: AuditPrinter, out: TextIO | None, total: int | None
) -> Iterator[Callable[[int], object]]:
    """Show a bar on standard error, if that is a terminal. It is gone when the audit ends."""
    if not sys.stderr.isatty():
        yield lambda count: None
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        if out and out.isatty():  # The bar must be redrawn below each line.
            report.print = lambda line: bar.console.out(line, highlight=False)
        task = bar.add_task("Auditing", total=total)
        yield lambda count: bar.advance(task, count)


def _count(number: int, one: str, many: str = "") -> str:
    return f"{number:,} {one if number == 1 else many or one + 's'}"
