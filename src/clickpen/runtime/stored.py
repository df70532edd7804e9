"""How a `Ref` reaches a stored run: through its inbox, whichever process holds it."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from clickpen.core.approvals import Approval, Decision
from clickpen.core.draft import number
from clickpen.core.errors import NotRunning
from clickpen.core.events import Cast, Done, Failed, Info
from clickpen.core.life import not_running
from clickpen.core.signals import Decide
from clickpen.core.snapshot import SEPARATOR
from clickpen.runtime.feed import Answer, settle, unwrap
from clickpen.runtime.host import outlast
from clickpen.runtime.view import View
from clickpen.runtime.viewed import Viewed, closed
from clickpen.store import inbox
from clickpen.store.inbox import Kind, Message, Posted

if TYPE_CHECKING:
    from clickpen.runtime.durable import Durable  # noqa: F401


class Stored(Viewed["Durable", View]):
    __slots__ = ()

    async def send(self, event: Cast | Info, id: str | None) -> None:
        try:
            unwrap(await self._deliver("signal", event, id))
        except inbox.Crowded:  # only the machine knows whether it would postpone this too
            unwrap(await self._deliver("receipted", event, id))

    async def approvals(self) -> list[Approval]:
        if self._feed.outcome and not await self._move_on():
            return []
        self._check_open()
        waiting = (await self._runs.store.run(self._view.id)).approvals
        return [each for each in waiting if each.id.startswith(self.id + SEPARATOR)]

    async def decide(self, approval: str, decision: Decision) -> None:
        signal = Decide(number(approval), decision)
        unwrap(await self._post("receipted", None, inbox.decide, self.host.now(), approval, signal))

    async def _send(self, message: Message) -> Done | Failed:
        terms = True, self._view.started, self._feed.outcome is not None
        return await self._post(
            message.kind, message, inbox.post, message, *terms, refusals=NotRunning
        )

    async def _ask_to_leave(self, message: Message) -> Done | Failed:
        return await self._post("signal", message, inbox.post, message, False, self._view.started)

    async def _wound_up(self) -> None:
        if held := self._view.holder():
            await outlast(held.crew.tasks_of(self.id))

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
            worker.views.follow(view)
            if not keep:
                answer.add_done_callback(lambda _: worker.spent.append((view.id, posted.number)))
