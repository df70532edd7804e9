"""The activity that does what a committed step asks of other runs. It is safe to repeat."""

from __future__ import annotations

import json
import time
from typing import Any

from temporalio import activity

from clickpen.core.errors import Overloaded, Unstorable
from clickpen.core.events import Down
from clickpen.core.registry import NO_SUCH_NAME, down_signal, name_clash
from clickpen.core.signals import Signal
from clickpen.store.inbox import bounce, builtin_codec
from clickpen.temporal import names
from clickpen.temporal.link import Link, key_of
from clickpen.temporal.wire import ERRANDS, Post


def told(target: str, signal: Signal) -> Post:
    return Post("signal", target, builtin_codec().dumps(signal))


class Errands:
    def __init__(self, link: Link, machine: str) -> None:
        self._link, self._machine = link, machine

    @activity.defn(name=ERRANDS)
    async def run(self, run: str, errands: str) -> list[Post]:
        """Gives a post for each child that cannot have its name."""
        info, clashes = activity.info(), []
        for at, (verb, *parts) in enumerate(json.loads(await self._link.shelf.get(run, errands))):
            activity.heartbeat()
            key = key_of(f"{info.workflow_run_id}", f"{info.activity_id} {at}")
            if verb == "claim" and not await names.claim(self._link, self._machine, *parts):
                child, stop = name_clash(parts[1], parts[0])
                clashes.append(Post("clash", child, builtin_codec().dumps(stop)))
            elif verb == "release":
                await names.release(self._link, *parts)
            elif verb == "post":
                await self._post(Post(**parts[0]), key)
            elif verb == "name":
                await self._by_name(parts[0], Post(**parts[1]), key)
        return clashes

    async def _post(self, post: Post, key: str) -> bool:
        post.time = time.time()
        if post.kind == "signal":
            post.key, post.keep = key, True
        return await self._link.post(post)

    async def _by_name(self, name: str, post: Post, key: str) -> None:
        reason: Any = NO_SUCH_NAME
        if claim := await names.claim_on(self._link, name):
            post.target = claim.holder
            try:
                if await self._post(post, key):
                    return
            except (Overloaded, Unstorable) as error:
                reason = error
        if post.kind == "watch":
            await self._post(told(*down_signal(post.key, Down(name, str(reason)))), key)
        elif post.sender:
            await self._post(told(*bounce(post.sender, str(reason))), key)
