"""How a `Ref` reaches a run on Temporal: messages are signals, and replies are in its history."""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING

from clickpen.core.approvals import Approval, Decision
from clickpen.core.errors import NotRunning
from clickpen.core.events import Cast, Done, Failed, Info
from clickpen.core.lifecycle import not_running
from clickpen.core.signals import Decide
from clickpen.core.snapshot import SEPARATOR, parent_of
from clickpen.core.step_state import work_id_of
from clickpen.runtime.stream import Answer, unwrap
from clickpen.runtime.view import ViewAddress
from clickpen.store.inbox import InboxMessage, builtin_codec
from clickpen.temporal.follower import Follower
from clickpen.temporal.link import key_of
from clickpen.temporal.tail import DECISION
from clickpen.temporal.wire import Post

if TYPE_CHECKING:
    from clickpen.temporal.cluster import Cluster  # noqa: F401


def posting(message: InboxMessage) -> Post:
    time, target, kind, id, sender, body = message
    return Post(kind, target, body or "", key_of(target, id), time, id is not None, sender)


def deciding(approval: str, decision: Decision, now: float) -> Post:
    body = builtin_codec().dumps(Decide(work_id_of(approval), decision))
    key = DECISION.join(["", approval, key_of(approval, None)])
    return Post("receipted", parent_of(approval), body, key, now)


class Remote(ViewAddress["Cluster", Follower]):
    __slots__ = ()

    async def send(self, event: Cast | Info, id: str | None) -> None:
        unwrap(await self._deliver("signal", event, id))

    async def approvals(self) -> list[Approval]:
        if self._publisher.outcome and not await self._follow_name():
            return []
        self._check_open()
        await self._view.refresh()
        waiting = self._view.tail.info().approvals
        return [each for each in waiting if each.id.startswith(self.id + SEPARATOR)]

    async def decide(self, approval: str, decision: Decision) -> None:
        self._check_open()
        unwrap(await self._post(deciding(approval, decision, self.host.now())))

    async def _send(self, message: InboxMessage) -> Done | Failed:
        self._check_open()
        post, kind = posting(message), message.kind
        if post.keep and (kind != "signal" or self._publisher.outcome):
            await self._view.refresh()  # so that no earlier refusal is taken for this one's
            if outcome := self._view.reply_to(post.key):
                return Done() if kind == "signal" else outcome
        if self._publisher.outcome:
            raise not_running(self.id, self._publisher.outcome)
        return await self._post(post)

    async def _post(self, post: Post) -> Done | Failed:
        view = self._view
        answer: Answer = self.host.loop.create_future()
        if post.kind != "signal":
            view.follow()
            view.expect(post.key, answer)
        try:
            if not await view.tail.link.post(post):
                await view.refresh()
                if post.keep and (outcome := view.reply_to(post.key)):
                    return Done() if post.kind == "signal" else outcome
                raise NotRunning(f"the run {view.id!r} is over")
            return Done() if post.kind == "signal" else await answer
        finally:
            answer.cancel()

    async def _wait_for_tasks(self) -> None:
        tail, ours = self._view.tail, self.id + SEPARATOR
        with contextlib.suppress(NotRunning):
            await tail.until(lambda: not any(key.startswith(ours) for key in tail.book["tasks"]))
