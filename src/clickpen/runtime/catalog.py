"""Which stored runs this worker has the code for, and which it must leave alone.

The store keeps only the name of a run's machine. A worker continues every run of the machines that
it serves. It continues a run of another machine only if that run has been attached by its id.

A name that the user gave is trusted. A class's name is not: it changes with the outermost wrapper,
and two agents may share it. So for such a name, the layout in the run's checkpoint is compared too.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TypeAlias

from clickpen.core.actions import checked_name
from clickpen.core.machine import AnyMachine
from clickpen.core.run_tree import RunTree
from clickpen.store.codec import codec_of
from clickpen.store.commits import DueRun
from clickpen.store.errors import Unreadable
from clickpen.store.layout import Traits, differs_in_wrappers, stored_traits, traits_of
from clickpen.store.load import missing_tools
from clickpen.store.polling import PollFilter
from clickpen.store.row_reader import RowReader

Machines: TypeAlias = Iterable[AnyMachine] | Mapping[str, AnyMachine]

CHECK_BATCH = 500  # attached runs that are checked at each lease renewal
TOOL_WAIT = 30.0  # seconds that a run is left for a worker that has the tool of its call
FORGET_WAIT = 3_600.0  # seconds after which such a run has surely been taken


class ClassName(str):
    """A machine's name that the user did not choose."""

    __slots__ = ()


def machines_by_name(machines: Machines) -> dict[str, AnyMachine]:
    if not isinstance(machines, Iterable):
        raise TypeError("machines is a list of machines, or a dict of them by name")
    if isinstance(machines, Mapping):
        pairs = list(machines.items())
    else:
        pairs = [(ClassName(type(machine).__name__), machine) for machine in machines]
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
        self._broken: set[str] = set()  # those of them that the store does not mark as unreadable
        self._left: dict[str, tuple[int, float]] = {}  # the step and the time, oldest first
        self._former_names: dict[str, str] = {}  # by run id
        self.newer_versions: dict[str, str] = {}  # the reason, by `machine + versions`

    def name_of(self, machine: AnyMachine) -> str:
        return self._names.get(id(machine)) or ClassName(type(machine).__name__)

    def set_name(self, machine: AnyMachine, name: str) -> None:
        """Store a machine's runs under this name, without serving all the runs that have it."""
        self._names[id(machine)] = checked_name(name, "a machine's name")

    def stored_name(self, run: str, machine: AnyMachine) -> str:
        """Return the name that a run may still have in the store, from before its wrappers."""
        return self._former_names.get(run, self.name_of(machine))

    def find(self, run: str, name: str) -> AnyMachine | None:
        """Return the machine for a run that is stored under this machine name."""
        machine = self._attached.get(run)
        if machine and name in (self.name_of(machine), self.stored_name(run, machine)):
            return machine
        return self.served.get(name)

    @property
    def adopts(self) -> bool:
        """True if a served machine's name would change with its wrappers."""
        return any(isinstance(name, ClassName) for name in self.served)

    def successor(self, name: str, reader: RowReader) -> AnyMachine | None:
        """Return the one served machine that is clearly a run's own, with other wrappers."""
        found = [m for m in self.served.values() if self.is_rewrapped(m, name, reader)]
        traits = stored_traits(reader) if found else None
        found = [machine for machine in found if traits and traits.points_to(traits_of(machine))]
        return found[0] if len(found) == 1 else None

    def choose(
        self, run: str, name: str, given: AnyMachine | None, reader: RowReader
    ) -> AnyMachine:
        """Return the machine with which to open a stored run, or raise if it is not that run's."""
        if (machine := given or self.find(run, name) or self.successor(name, reader)) is None:
            raise LookupError(
                f"the run {run!r} is a {name}, and this Runtime has no machine of that name: "
                "list it in Runtime(machines=[...])"
            )
        renamed = self.name_of(machine) != name
        if renamed and not self.is_rewrapped(machine, name, reader):
            self.check(run, name, machine)
        self.check_owner(run, machine, reader)
        if machine is not self.find(run, name):  # It was another machine that could not load it.
            self._unloadable.pop(run, None)
        if renamed:
            self._former_names[run] = name
        return machine

    def check(self, run: str, name: str, machine: AnyMachine) -> None:
        if (ours := self.name_of(machine)) != name:
            raise ValueError(f"the run {run!r} is in the store as a {name}, not a {ours}")

    def check_same(self, run: str, open_with: AnyMachine, machine: AnyMachine) -> None:
        """Raise unless a run that is open here could be this machine's too."""
        self.check(run, self.name_of(open_with), machine)
        self._check_traits(run, machine, traits_of(open_with), None)

    def check_owner(self, run: str, machine: AnyMachine, reader: RowReader) -> None:
        """Raise `Unreadable` if the run is another machine's, with which this shares a class."""
        self._check_traits(run, machine, Traits.of(reader.layout), reader.document.get("not"))

    def _check_traits(
        self, run: str, machine: AnyMachine, stored: Traits, excluded: object
    ) -> None:
        if not isinstance(name := self.name_of(machine), ClassName):
            return
        ours = traits_of(machine)
        if stored.rules_out(ours) or (excluded and excluded == ours.digest()):
            tools = f"with the tools {sorted(stored.tools)}, not {sorted(ours.tools)}"
            raise Unreadable(
                f"cannot open the run {run!r}: it belongs to another {name}, "
                f"{'with another prompt' if stored.tools == ours.tools else tools}. Give each a "
                "name, as in machines={'billing': billing}. If this is the same one, changed, "
                f"name it {name!r}"
            )

    def namesake(self, machine: AnyMachine) -> dict[str, str]:
        """Return the checkpoint keys that keep a served machine of the same name off a new run."""
        other = self.served.get(self.name_of(machine))
        if other is None or traits_of(other) == traits_of(machine):
            return {}
        return {"not": traits_of(other).digest()}

    def is_rewrapped(self, machine: AnyMachine, name: str, reader: RowReader) -> bool:
        return isinstance(self.name_of(machine), ClassName) and differs_in_wrappers(
            machine, name, reader
        )

    def attach(self, run: str, machine: AnyMachine) -> bool:
        """Remember a run's machine. Return True if it is not served, so polling would miss it."""
        served = self.served.get(self.name_of(machine)) is machine
        if unserved := not served or run in self._former_names:
            self._attached[run] = machine
        return unserved

    def forget(self, run: str) -> None:
        self._attached.pop(run, None)
        self._former_names.pop(run, None)
        self._unloadable.pop(run, None)

    def next_attached(self) -> list[str]:
        """Return the ids of the next batch of attached runs, in rotation."""
        self._unchecked = self._unchecked or list(self._attached)
        batch, self._unchecked[-CHECK_BATCH:] = self._unchecked[-CHECK_BATCH:], []
        return batch

    def filter(self, limit: int) -> PollFilter:
        self._broken = {run for run in self._broken if run in self._unloadable}
        limit = limit and limit + len(self._broken) + len(self._left)  # these are polled too
        return PollFilter(list(self.served), list(self.newer_versions), limit)

    def mark_unloadable(self, run: str, step: int, error: Exception) -> None:
        self._unloadable[run] = step, error
        if not isinstance(error, Unreadable | TypeError):
            self._broken.add(run)

    def lacks_tool(self, tree: RunTree, reader: RowReader, now: float) -> str | None:
        """Return why a run must be left to a worker that has a tool which this code lacks.

        Nothing stored says whether this code is older, or has removed the tool. But a worker with
        the tool takes a due run at once, so the tool is gone if the run stays at this step.
        """
        if not (names := missing_tools(tree, reader)):
            return None
        while self._left and next(iter(self._left.values()))[1] < now - FORGET_WAIT:
            del self._left[next(iter(self._left))]
        if self._left.get(tree.id, (None,))[0] != reader.step:
            self._left.pop(tree.id, None)
            self._left[tree.id] = reader.step, now
        if not self.is_left(tree.id, reader.step, now):
            return None
        return (
            f"this code lacks the tool {', '.join(names)}. If no worker that has it takes the run "
            f"in {TOOL_WAIT:g} s, the call does not run"
        )

    def is_left(self, run: str, step: int, now: float) -> bool:
        left_at, since = self._left.get(run, (None, 0))
        return left_at == step and now < since + TOOL_WAIT

    def skip_newer(self, due_key: str, reason: str) -> bool:
        """Stop polling for runs with this `machine + versions`. Return True the first time."""
        is_new = due_key not in self.newer_versions
        self.newer_versions[due_key] = reason
        return is_new

    def refusal(self, due: DueRun) -> Exception | None:
        """Return the reason that this worker cannot take a due run, or None."""
        step, error = self._unloadable.get(due.id, (None, None))
        if step == due.step:
            return error
        self._unloadable.pop(due.id, None)
        if why := self.newer_versions.get(due.machine + due.versions):
            return Unreadable(f"cannot open the run {due.id!r}: {why}")
        return None
