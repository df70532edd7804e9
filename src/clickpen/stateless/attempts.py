"""One call of an action: its validation, its timeout and its retries.

Every attempt gets copies of its own, so none sees what an earlier one changed.
"""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count
from typing import Any

from clickpen.core.errors import OutcomeUnknown, TimedOut, explain
from clickpen.core.hints import checker, spell
from clickpen.functions import InvalidArguments
from clickpen.stateless.actions import Action
from clickpen.stateless.errors import AgentError, Kind
from clickpen.stateless.options import Settings
from clickpen.stateless.values import copied
from clickpen.threads import invoke


@dataclass(frozen=True, slots=True)
class Invocation:
    """An action with all that it is given."""

    action: Action
    params: dict[str, Any]
    state: dict[str, Any]
    context: Any
    key: str

    async def make(self, settings: Settings) -> tuple[Any, int]:
        """What the action returned and after how many attempts, or an `AgentError`."""
        for attempts in count(1):
            call = self._bind()
            try:
                async with asyncio.timeout(settings.timeout) as deadline:
                    return await invoke(call), attempts
            except (Exception, SystemExit, asyncio.CancelledError) as error:
                if (task := asyncio.current_task()) and task.cancelling():
                    raise  # else a cancellation was the action's own, and is its failure
                cause = error
            kind: Kind = "execution"
            reason, retry = explain(cause), settings.retry
            if deadline.expired():
                kind, reason = "timeout", f"it did not finish in {settings.timeout:g} s"
                if not self.action.idempotent:
                    reason += ", and may or may not have taken effect"
                    reason += ". To retry that, mark it @action(idempotent=True)" * bool(retry)
                    retry = None
                cause = (TimedOut if self.action.idempotent else OutcomeUnknown)(reason)
            wait = None
            if retry and isinstance(cause, Exception):
                wait = retry.wait(cause, attempts, self.key)
            if wait is None:
                break
            await asyncio.sleep(wait)
        raise AgentError(kind, reason, attempts=attempts) from cause

    def _bind(self) -> Callable[[], Any]:
        for hint in self.action.context_types:
            if not checker(hint)(self.context):
                raise AgentError(
                    "validation",
                    f"it needs a context of type {spell(hint)}, but got "
                    f"{spell(type(self.context))}: plan it with context=...",
                )
        state = copied(self.state) if self.action.takes_state else None
        context = copied(self.context) if self.action.context_types else None
        try:
            return self.action.bind(copied(self.params), context=context, key=self.key, state=state)
        except InvalidArguments as error:
            why = str(error)
            for name in ("state", "context"):
                if name in self.action.parameters.get("required", ()) and name not in self.params:
                    why += f". To receive the {name}, annotate that as {name.title()}[...]"
            raise AgentError("validation", why) from None
        except Exception as error:
            raise AgentError("validation", f"a validator raised {explain(error)}") from error
