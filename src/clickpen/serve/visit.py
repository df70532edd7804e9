"""What a route is given: the caller, and the runs as that caller may reach them.

A route takes `visit: Visiting`, and gets every run through `visit.run(id)`.
"""

import os
from collections.abc import Awaitable
from dataclasses import dataclass
from typing import Annotated, Any, TypeVar

from fastapi import Depends, Request

from clickpen.core.approvals import Decision
from clickpen.core.engine import checked_id
from clickpen.core.errors import Crashed, NotRunning, Overloaded
from clickpen.core.machine import AnyMachine
from clickpen.runtime.ref import Ref
from clickpen.runtime.runtime import Runtime
from clickpen.serve.auth import Access, digest, within
from clickpen.serve.following import Followers
from clickpen.serve.problems import Problem, closing, invalid, told
from clickpen.serve.shapes import Served
from clickpen.store import RunInfo, Store, StoreError, Unreadable

T = TypeVar("T")


class NotWaiting(Problem):
    """An approval has been decided, or never was."""


@dataclass(frozen=True)
class Visit:
    access: Access
    served: dict[str, Served]  # by the name that `RunInfo.machine` has
    store: Store
    followers: Followers
    _runtime: Runtime | None

    async def run(self, id: str) -> RunInfo:
        """One of the caller's runs. Its `id` is the one to give to the store."""
        if (info := await self.find(id)) is None:
            raise Problem(404, "NotFound", f"there is no run {id!r:.100}")
        return info

    async def find(self, id: str) -> RunInfo | None:
        try:
            return await self.store.run(within(self.access, id))
        except Unreadable:
            raise
        except (LookupError, ValueError):
            return None

    def machine(self, info: RunInfo) -> AnyMachine | None:
        return served.machine if (served := self.served.get(info.machine)) else None

    def require(self, granted: bool, what: str) -> None:
        if not granted:
            raise Problem(403, "Forbidden", f"you may not {what}")

    def chosen(self, name: str | None) -> Served:
        """The machine of this name, which may be left out if there is only one."""
        if name is None and len(self.served) == 1:
            return next(iter(self.served.values()))
        if name not in self.served:
            names = ", ".join(self.served)
            raise invalid(
                f'"machine" is one of: {names}' if names else "this server has no machine"
            )
        return self.served[name]

    def key(self, given: str | None) -> str | None:
        """A caller's idempotency key, which is no other caller's."""
        return None if given is None else digest(self.access.user, given)

    def new_id(self, given: str | None, key: str | None) -> str:
        id = within(self.access, given or self.key(key) or os.urandom(16).hex())
        try:
            return checked_id(id)
        except ValueError as error:
            raise invalid(str(error)) from None

    async def start(self, served: Served, input: Any, id: str) -> None:
        """Starting it again with the same input is harmless."""
        assert self._runtime
        try:
            await self._runtime.spawn(served.machine, input, id=id, context=self.access.context)
        except Exception as error:
            self._check_open()
            if isinstance(error, StoreError | Unreadable | Crashed | TypeError):  # not the client's
                raise
            if await self.find(id):
                why = f"there is a run {id!r} with another machine, input or context"
                raise Problem(409, "Conflict", why) from None
            raise Problem(422, **told(error)) from None

    async def decide(self, info: RunInfo, approval: str, decision: Decision) -> None:
        """Only by the approval's id, so that a resend cannot decide on the next one."""
        self.require(self.access.may_decide, "approve or deny")
        late = NotWaiting(409, "NotWaiting", f"no approval with the id {approval!r:.100} waits")
        if all(each.id != approval for each in info.approvals):
            raise late
        try:
            await self.store.decide(info.id, decision, approval)
        except (LookupError, NotRunning):
            raise late from None

    async def ref(self, info: RunInfo) -> Ref[Any]:
        if self._runtime is None or info.machine not in self.served:
            raise Problem(409, "NoMachine", f"this server does not have the machine {info.machine}")
        return await self.outcome(self._runtime.get(info.id))

    async def outcome(self, work: Awaitable[T]) -> T:
        """What a run answers. If it refuses, that is no fault of the server's."""
        self._check_open()
        try:
            return await work
        except (StoreError, Unreadable):
            raise
        except Overloaded as error:
            raise Problem(429, **told(error), headers={"Retry-After": "1"}) from None
        except Exception as error:
            if isinstance(error, NotRunning | RuntimeError):
                self._check_open()
            raise Problem(409, **told(error)) from None

    def _check_open(self) -> None:
        if self.followers.closed:
            raise closing()


async def _visit(request: Request) -> Visit:
    service = request.app.state.service
    opened, access = await service.opened(), request.scope["clickpen.access"]
    return Visit(access, service.served, opened.store, opened.followers, opened.runtime)


Visiting = Annotated[Visit, Depends(_visit)]
