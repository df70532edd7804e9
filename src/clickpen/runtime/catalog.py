"""Which stored runs this process has the code for, and which it must leave alone.

A row holds only the name of its machine. A runtime carries on every run of the machines that it
serves, and of other machines only the runs that it has been given by id.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TypeAlias

from clickpen.core.actions import checked_name
from clickpen.core.machine import AnyMachine
from clickpen.runtime.logs import log, log_fields
from clickpen.store.codec import codec_of
from clickpen.store.errors import Unreadable
from clickpen.store.load import newer_version_reason
from clickpen.store.polling import DueRun, PollFilter

Machines: TypeAlias = Iterable[AnyMachine] | Mapping[str, AnyMachine]

ROUND = 500


def machines_by_name(machines: Machines) -> dict[str, AnyMachine]:
    if not isinstance(machines, Iterable):
        raise TypeError("machines is a list of machines, or a dict of them by name")
    pairs = (
        list(machines.items())
        if isinstance(machines, Mapping)
        else [(type(machine).__name__, machine) for machine in machines]
    )
    served: dict[str, AnyMachine] = {}
    for name, machine in pairs:
        checked_name(name, "a machine's name")
        codec_of(machine)  # refuses what is no machine, or cannot be stored
        if served.setdefault(name, machine) is not machine:
            raise ValueError(f"two machines are called {name}: give them as a dict by name")
    return served


class MachineCatalog:
    def __init__(self, machines: Machines) -> None:
        self.served = machines_by_name(machines)
        self._names = {id(machine): name for name, machine in self.served.items()}
        self._given: dict[str, AnyMachine] = {}  # those that are not served, by the run's id
        self._round: list[str] = []
        self._shunned: dict[str, tuple[int, Exception]] = {}  # until the run is past this step
        self._newer: dict[str, None] = {}

    def name_of(self, machine: AnyMachine) -> str:
        return self._names.get(id(machine), type(machine).__name__)

    def set_name(self, machine: AnyMachine, name: str) -> None:
        """Store a machine's runs under this name, without serving all the runs that have it."""
        self._names[id(machine)] = checked_name(name, "a machine's name")

    def find(self, run: str, name: str) -> AnyMachine | None:
        """The machine for a run whose row has this name."""
        given = self._given.get(run)
        return given if given and self.name_of(given) == name else self.served.get(name)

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
        """Gives whether it takes that to find the run again."""
        if unserved := self.served.get(self.name_of(machine)) is not machine:
            self._given[run] = machine
        return unserved

    def forget(self, run: str) -> None:
        self._given.pop(run, None)
        self._shunned.pop(run, None)

    def some_given(self) -> list[str]:
        """The next few of the runs that were given by id. Each has its turn."""
        self._round = self._round or list(self._given)
        some, self._round[-ROUND:] = self._round[-ROUND:], []
        return some

    def search(self, room: int) -> PollFilter:
        return PollFilter(list(self.served), list(self._newer), room and room + len(self._shunned))

    def shun(self, run: str, step: int, error: Exception) -> None:
        self._shunned[run] = step, error

    def refusal(self, due: DueRun, machine: AnyMachine) -> Exception | None:
        """Why this process cannot take a run that is due."""
        step, error = self._shunned.get(due.id, (None, None))
        if step == due.step:
            return error
        self._shunned.pop(due.id, None)
        if why := newer_version_reason(machine, due.versions):
            if due.machine + due.versions not in self._newer:
                self._newer[due.machine + due.versions] = None
                log.warning(
                    "runs such as %r are left to newer code: %s",
                    due.id,
                    why,
                    extra=log_fields(due.id),
                )
            return Unreadable(f"cannot open the run {due.id!r}: {why}")
        return None
