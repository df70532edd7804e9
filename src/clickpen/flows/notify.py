"""Notify: tells a function of each approval and question that waits inside a flow.

Each telling is an idempotent task, so it is made at least once. It is repeated until it succeeds,
or its request no longer waits. Work and timers are named by the request's id without its run's id,
which a fork changes.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from datetime import timedelta
from functools import cached_property
from typing import Any, ClassVar, Generic, TypeVar

from clickpen.core.actions import delegate, emit, reply, seconds, task, timeout
from clickpen.core.approvals import Approval
from clickpen.core.current_step import waiting_inside
from clickpen.core.errors import Failure, format_error
from clickpen.core.events import Call, Done, Event, Failed, Timeout
from clickpen.core.joining import RunningFlow
from clickpen.core.machine import Machine
from clickpen.core.moves import Next, fail, goto, keep
from clickpen.core.orders import Action
from clickpen.core.questions import Question, Waiting
from clickpen.core.snapshot import root_of
from clickpen.core.states import state
from clickpen.injection import Hook

In = TypeVar("In", contravariant=True)
R = TypeVar("R", covariant=True)

TELL_SECONDS = 60
MAX_BACKOFF = 3_600  # seconds


@dataclass(frozen=True)
class Notice:
    """A request that waits in the run `run`. `reminder` is 0 at first, and then counts up."""

    run: str
    request: Approval | Question
    reminder: int = 0


class Notify(Machine[In, Any, R, Any], Generic[In, R]):
    """Run any flow, and call `tell(notice)` when it waits for a person, and after each of `remind`.

    `tell` may also take `IdempotencyKey`, `Context[...]` and `Live[...]` parameters.
    """

    answers: ClassVar[Any] = Waiting

    flow: Machine[In, Any, R, Any]
    tell: Callable[..., Any]
    _: KW_ONLY
    remind: Sequence[float | timedelta] = ()

    def __post_init__(self) -> None:
        if not isinstance(self.flow, Machine):
            raise TypeError(f"Notify takes a machine and then a function, not {self.flow!r:.60}")
        if not isinstance(self.remind, Iterable):
            raise TypeError("remind is a list of times since the wait began: remind=[3600]")
        if self._hook.memory_types:
            raise TypeError("Notify's function cannot take Memory[...]")
        input, _, result, _ = self.flow._types
        remind = tuple(sorted(map(seconds, self.remind)))
        vars(self).update(remind=remind, _types=(input, Any, result, None))

    def init(self, input: In) -> Next[Any]:
        return goto(self.working, delegate(self.flow, input), data=None)

    def join_running(self, running: RunningFlow) -> Next[Any]:
        """Tell of what waits already, since it may have begun to wait before this was added."""
        places = [request.id.removeprefix(root_of(request.id)) for request in running.waiting]
        timers = [timeout(f"remind {place}", 0, (place, 0, True)) for place in places]
        ignored: Any = None
        return goto(self.working, delegate(self.flow, ignored), *timers, data=None)

    @state(runs=["flow"])
    def working(self, event: Event, partial: Any) -> Next[Any]:
        match event:
            case Call(Waiting(request) as report):
                return keep(reply(report, None), *self._attempt(request, 0, True))
            case Timeout((place, reminder, first)):
                waiting = self._still_waiting(place)
                return keep(*self._attempt(waiting, reminder, first)) if waiting else keep()
            case Done(result, "flow"):
                return self.stop(result)
            case Failed(error, "flow", partial):
                return fail(error, data=partial)
            case Done():
                return keep()
            case Failed(error, key):
                place, reminder = key.split()
                why = f"nobody was told of {root_of(self.run_id)}{place}: {format_error(error)}"
                return keep(emit(Failure(why)), *self._retry(place, int(reminder)))
        return None

    async def send(self, notice: Notice) -> None:
        key = f"{notice.request.id}.{notice.reminder}"
        await self._hook.call(self.context, notice, key=key)

    def settle(self, state: str, partial: Any, inner: Any) -> Any:
        return partial if inner is None else inner

    def context_types(self) -> Iterable[Any]:
        return self._hook.context_types

    def live_types(self) -> Iterable[Any]:
        """Return the classes that its function takes as `Live[...]`."""
        return self._hook.live_types

    @cached_property
    def _hook(self) -> Hook:
        injected = "IdempotencyKey, Context[...] or Live[...]"
        return Hook(self.tell, "Notify's function", ["the Notice"], injected=injected)

    def _attempt(self, request: Approval | Question, reminder: int, first: bool) -> list[Action]:
        """Start one telling. The first attempt also sets the timer of the next reminder."""
        run = root_of(request.id)
        place = request.id.removeprefix(run)
        notice, key = Notice(run, request, reminder), f"{place} {reminder}"
        actions = [task(self.send, notice, key=key, timeout=TELL_SECONDS, idempotent=True)]
        if first and reminder < len(self.remind):
            left = request.since + seconds(self.remind[reminder]) - self.now
            actions.append(timeout(f"remind {place}", max(0, left), (place, reminder + 1, True)))
        return actions

    def _retry(self, place: str, reminder: int) -> list[Action]:
        """Pause for as long as this telling is overdue, so that each pause doubles the last."""
        if (request := self._still_waiting(place)) is None:
            return []
        due = request.since + sum(map(seconds, self.remind[reminder - 1 : reminder]))
        pause = min(max(self.now - due, 1), MAX_BACKOFF)
        return [timeout(f"retry {place} {reminder}", pause, (place, reminder, False))]

    def _still_waiting(self, place: str) -> Approval | Question | None:
        id = root_of(self.run_id) + place
        return next((request for request in waiting_inside() if request.id == id), None)
