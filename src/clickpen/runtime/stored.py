"""How a `Ref` reaches a stored run: through its inbox, whichever process holds it."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from clickpen.core.actions import Duration
from clickpen.core.approvals import Approval, Decision
from clickpen.core.blueprint import blueprint
from clickpen.core.draft import number
from clickpen.core.errors import NotRunning
from clickpen.core.events import Cast, Done, Failed, Info
from clickpen.core.life import not_running
from clickpen.core.machine import AnyMachine
from clickpen.core.signals import Decide, Leave
from clickpen.core.snapshot import SEPARATOR
from clickpen.core.supervisor import grace
from clickpen.runtime.feed import Stream, unwrap
from clickpen.runtime.host import outlast
from clickpen.runtime.view import Answer, View, settle
from clickpen.runtime.worker import closed
from clickpen.store import inbox
from clickpen.store.codec import codec_of
from clickpen.store.inbox import Kind, Message, Posted

if TYPE_CHECKING:
    from clickpen.runtime.durable import Durable


class Stored:
    """The address of a stored run. With `follows`, of whichever run has that name."""

    __slots__ = ("_feed", "_follows", "_runs", "_view", "host")

    def __init__(self, runs: Durable, view: View, id: str, follows: str | None = None) -> None:
        self._runs, self._view, self._feed, self._follows = runs, view, view.feeds[id], follows
        self.host = runs.host

    @property
    def id(self) -> str:
        return self._feed.snapshot.id

    @property
    def machine(self) -> AnyMachine:
        return blueprint(self._view.machine).members[self._flow].machine

    @property
    def _flow(self) -> str:
        return self._feed.snapshot.frames[0].place.flow

    @property
    def state(self) -> Any:
        return self._feed.snapshot.state

    @property
    def outcome(self) -> Done | Failed | None:
        return self._feed.outcome

    async def call(self, message: object, id: str | None) -> Done | Failed:
        return await self._deliver(partial(self._message, "call", Cast(message), id))

    async def send(self, event: Cast | Info, id: str | None) -> None:
        unwrap(await self._deliver(partial(self._message, "signal", event, id)))

    async def approvals(self) -> list[Approval]:
        if self._feed.outcome and not await self._move_on():
            return []
        self._check_open()
        waiting = (await self._runs.store.run(self._view.id)).approvals
        return [each for each in waiting if each.id.startswith(self.id + SEPARATOR)]

    async def decide(self, approval: str, decision: Decision) -> None:
        signal = Decide(number(approval), decision)
        unwrap(await self._post("decision", None, inbox.decide, self.host.now(), approval, signal))

    async def ended(self) -> Done | Failed:
        if self._feed.outcome is None or await self._move_on():
            self._follow()
        return await self._feed.ended()

    async def stop(self, within: Duration | None) -> None:
        if self._feed.outcome and not await self._move_on():
            return
        if self._feed.snapshot.life:
            raise ValueError(
                f"{self.id!r} is supervised: call its supervisor with RemoveChild(name)"
            )
        body = inbox.plain().dumps(Leave(grace(self.machine, within)))
        leave = Message(self.host.now(), self.id, "signal", None, None, body)
        sent = await self._post("signal", leave, inbox.post, leave, False, self._view.started)
        if isinstance(sent, Failed) and not isinstance(sent.error, NotRunning):
            raise sent.error
        self._follow()
        await self._feed.ended(heeding=False)
        ours = (task for task in self.host.tasks if task.get_name().startswith(self.id + SEPARATOR))
        await outlast(list(ours))

    def stream(self, backlog: int) -> Stream:
        stream = self._feed.subscribe(backlog)
        stream._check = partial(Stored._follow, Stored(self._runs, self._view, self._view.id))
        self._runs.worker.follow(self._view)
        return stream

    def _follow(self) -> None:
        self._check_open()
        self._runs.worker.follow(self._view)

    def _check_open(self) -> None:
        if self._runs.worker.closing:
            outcome = self._feed.outcome
            raise not_running(self.id, outcome) if outcome else closed(self.id)

    async def _move_on(self) -> bool:
        """Go on to a later run of the name, if there is one."""
        if self._follows is None or self._runs.worker.closing:
            return False
        heir = await self._runs.find(self._follows, self._view.machine)
        if heir is None or heir._feed.outcome:
            return False
        self._view, self._feed = heir._view, heir._feed
        return True

    async def _deliver(self, send: Callable[[], Awaitable[Done | Failed]]) -> Done | Failed:
        if self._feed.outcome:
            await self._move_on()
        try:
            return await send()
        except NotRunning:  # so it was not accepted
            if not self._runs.worker.closing:
                await self._runs.refresh(self._view)
            if await self._move_on():
                return await send()
            if outcome := self._feed.outcome:
                raise not_running(self._feed.snapshot.name or self.id, outcome) from _cause(outcome)
            raise

    async def _message(self, kind: Kind, event: Cast | Info, id: str | None) -> Done | Failed:
        machine = self._view.machine
        blueprint(machine).check_message(event.message, self._flow)
        if self._feed.outcome and id is None:  # with an id, it may have had its reply
            raise not_running(self.id, self._feed.outcome)
        message = Message(self.host.now(), self.id, kind, id, None, codec_of(machine).dumps(event))
        terms = True, self._view.started, self._feed.outcome is not None
        return await self._post(kind, message, inbox.post, message, *terms, refusals=NotRunning)

    async def _post(
        self,
        kind: Kind,
        message: Message | None,
        work: Callable[..., Posted | Exception],
        *arguments: Any,
        refusals: Any = (),
    ) -> Done | Failed:
        """Wait until a message is in the inbox, and for its reply if that kind has one."""
        self._check_open()
        view, worker = self._view, self._runs.worker
        answer: Answer = self.host.loop.create_future()

        def posted(job: asyncio.Future[Posted | Exception]) -> None:
            """Even if its sender has given up, and before any later commit is acted on."""
            result = job.exception() or job.result()
            if isinstance(result, refusals) and not answer.done():
                answer.set_exception(result)
            elif isinstance(result, Exception):
                settle(answer, Failed(result))
            elif isinstance(result, Posted):
                self._await_reply(view, kind, result, answer, message is None or bool(message.id))
                held = worker.held(view.id)
                if held and message and not result.again and result.number == held.received + 1:
                    held.receive([(result.number, message)])
                elif result.owner in (None, worker.id) and not view.over:
                    worker.collect(view.id, view.machine)

        worker.clerk.write(view.id, work, *arguments).add_done_callback(posted)
        return await answer

    def _await_reply(
        self, view: View, kind: Kind, posted: Posted, answer: Answer, keep: bool
    ) -> None:
        worker = self._runs.worker
        if posted.reply:
            settle(answer, view.decode(posted.reply))
        elif kind == "signal":
            settle(answer, Done())
        elif worker.closing:
            settle(answer, Failed(closed(view.id)))
        elif outcome := view.feeds[view.id].outcome:  # and the run has been retried since
            settle(answer, Failed(not_running(view.id, outcome)))
        else:
            view.expect(posted.number, answer)
            worker.follow(view)
            if not keep:
                answer.add_done_callback(lambda _: worker.spent.append((view.id, posted.number)))


def _cause(outcome: Done | Failed) -> Exception | None:
    return outcome.error if isinstance(outcome, Failed) else None
