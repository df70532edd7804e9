"""Runs a flow and keeps all that a subscriber saw."""

from dataclasses import dataclass, field

from clickpen import Machine, Runtime, goto, state, state_timeout
from clickpen.runtime import Emitted, Progress


@dataclass
class Watched:
    said: list = field(default_factory=list)
    outcome: object = None
    error: Exception = None
    partial: object = None


async def watch(flow, input, **options):
    seen = Watched()
    async with Runtime() as runtime:
        ref = await runtime.spawn(flow, input, **options)
        try:
            async for update in ref.stream():
                seen.said += [update.value] if isinstance(update, Emitted | Progress) else []
            seen.outcome = await ref.result()
        except Exception as error:
            seen.error, seen.partial = error, ref.partial
    return seen


class Shout(Machine[str, str, str]):
    """Says it louder, in a moment."""

    def init(self, input):
        return goto(self.breathing, state_timeout(0.1), data=input)

    @state
    def breathing(self, event, data):
        return self.stop(data.upper())
