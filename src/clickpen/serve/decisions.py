"""Finds out how an approval or a question ended, for a person who came too late to it."""

from contextlib import suppress

from clickpen.core.approvals import Decision
from clickpen.core.questions import UserAnswer, choice_label
from clickpen.core.signals import Decide
from clickpen.core.snapshot import SEPARATOR
from clickpen.store import RunInfo, Store, Unreadable
from clickpen.store.codec import compact_json
from clickpen.store.inbox import ENDED, builtin_codec
from clickpen.store.records import is_a, may_contain
from clickpen.store.store import StepReader

MAX_SEARCHED = 500  # steps
MAX_QUOTED = 300  # characters


async def find_decision(
    store: Store, run: RunInfo, id: str, after: int
) -> Decision | UserAnswer | None:
    """Return a request's decision or answer, from the inbox or from the steps after `after`.

    The inbox is read first, so a decision that a worker takes meanwhile is found in a step.
    """
    unread = [] if run.status in ENDED else await store._unread(run.id)
    for step in await StepReader(store, run.id).read(after, MAX_SEARCHED):
        for update in step.updates:
            if isinstance(update, dict) and is_a(update, Decision, UserAnswer):
                decision: Decision | UserAnswer = builtin_codec().loads(compact_json(update))
                if decision.id == id:
                    return decision
    for _, message in unread:
        if message.body and may_contain(message.body, Decide):
            with suppress(Unreadable):  # Only the machine can read a message of its own types.
                signal = builtin_codec().loads(message.body)
                if isinstance(signal, Decide) and id == f"{message.target}{SEPARATOR}{signal.id}":
                    return signal.decision
    return None


def describe_decision(decision: Decision | UserAnswer) -> str:
    by = f" by {decision.by}" if decision.by else ""
    if isinstance(decision, UserAnswer):
        if decision.declined:
            return f"it was declined{by}"
        return f"it was answered{by}: {choice_label(decision.value):.{MAX_QUOTED}}"
    text = f"it was {'approved' if decision.approved else 'denied'}{by}"
    if decision.arguments is not None:
        text += f", with the arguments {choice_label(decision.arguments):.{MAX_QUOTED}}"
    return f"{text}: {decision.why:.{MAX_QUOTED}}" if decision.why else text
