"""Which stored runs this worker has the code for, and which it must leave alone.

The store keeps only the name of a run's machine. A worker continues every run of the machines that
it serves. It continues a run of another machine only if that run has been attached by its id.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TypeAlias

from clickpen.core.actions import checked_name
from clickpen.core.machine import AnyMachine
from clickpen.runtime.logs import log, log_fields
from clickpen.store.codec import codec_of
from clickpen.store.commits import DueRun, PollFilter
from clickpen.store.errors import Unreadable
from clickpen.store.load import newer_version_reason

Machines: TypeAlias = Iterable[AnyMachine] | Mapping[str, AnyMachine]

CHECK_BATCH = 500  # attached runs that are checked at each lease renewal


def machines_by_name(machines: Machines) -> dict[str, AnyMachine]:
    if not isinstance(machines, Iterable):
        raise TypeError("machines is a list of machines, or a dict of them by name")
    if isinstance(machines, Mapping):
        pairs = list(machines.items())
    else:
        pairs = [(type(machine).__name__, machine) for machine in machines]
    served: dict[str, AnyMachine] = {}
    for name, machine in pairs:
        checked_name(name, "a machine's name")
        codec_of(machine)  # raises unless this is a machine that can be stored
        if served.setdefault(name, machine) is not machine:
            raise ValueError(f"two machines are called {name}: give them as a dict by name")
    return served


class MachineCatalog:
    def __init__(self, machines: Machines) -> None:
        self.served = machines_by_name(machines)
        self._names = {id(machine): name for name, machine in self.served.items()}
        self._attached: dict[str, AnyMachine] = {}  # machines that are not served, by run id
        self._unchecked: list[str] = []
        self._unloadable: dict[str, tuple[int, Exception]] = {}  # the step that failed to load
        self._newer_versions: dict[str, None] = {}

    def name_of(self, machine: AnyMachine) -> str:
        return self._names.get(id(machine), type(machine).__name__)

    def set_name(self, machine: AnyMachine, name: str) -> None:
        """Store a machine's runs under this name, without serving all the runs that have it."""
        self._names[id(machine)] = checked_name(name, "a machine's name")

    def find(self, run: str, name: str) -> AnyMachine | None:
        """Return the machine for a run that is stored under this machine name."""
        machine = self._attached.get(run)
        return machine if machine and self.name_of(machine) == name else self.served.get(name)

    def choose(self, run: str, name: str, given: AnyMachine | None) -> AnyMachine:
        if (machine := given or self.find(run, name)) is None:
            raise LookupError(
                f"the run {run!r} is a {name}, and this Runtime has no machine of that name: "
                "list it in Runtime(machines=[...])"
            )
        self.check(run, name, machine)
        return machine

    def check(self, run: str, name: str, machine: AnyMachine) -> None:
        if (ours := self.name_of(machine)) != name:
            raise ValueError(f"the run {run!r} is in the store as a {name}, not a {ours}")

    def attach(self, run: str, machine: AnyMachine) -> bool:
        """Remember a run's machine. Return True if it is not served, so polling would miss it."""
        if unserved := self.served.get(self.name_of(machine)) is not machine:
            self._attached[run] = machine
        return unserved

    def forget(self, run: str) -> None:
        self._attached.pop(run, None)
        self._unloadable.pop(run, None)

    def next_attached(self) -> list[str]:
        """Return the ids of the next batch of attached runs, in rotation."""
        self._unchecked = self._unchecked or list(self._attached)
        batch, self._unchecked[-CHECK_BATCH:] = self._unchecked[-CHECK_BATCH:], []
        return batch

    def filter(self, limit: int) -> PollFilter:
        limit = limit + len(self._unloadable) if limit else 0  # unloadable runs are polled too
        return PollFilter(list(self.served), list(self._newer_versions), limit)

    def mark_unloadable(self, run: str, step: int, error: Exception) -> None:
        self._unloadable[run] = step, error

    def refusal(self, due: DueRun, machine: AnyMachine) -> Exception | None:
        """Return the reason that this worker cannot take a due run, or None."""
        step, error = self._unloadable.get(due.id, (None, None))
        if step == due.step:
            return error
        self._unloadable.pop(due.id, None)
        if why := newer_version_reason(machine, due.versions):
            if due.machine + due.versions not in self._newer_versions:
                self._newer_versions[due.machine + due.versions] = None
                text = "runs such as %r are left to newer code: %s"
                log.warning(text, due.id, why, extra=log_fields(due.id))
            return Unreadable(f"cannot open the run {due.id!r}: {why}")
        return None
