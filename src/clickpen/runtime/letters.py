"""From a message that has waited as text, to the signal that its run takes."""

from __future__ import annotations

from clickpen.core.blueprint import blueprint
from clickpen.core.events import Call, Caller
from clickpen.core.family import Family, Letter
from clickpen.runtime.logs import log_unwanted_bounce
from clickpen.store.codec import codec_of
from clickpen.store.errors import Unreadable
from clickpen.store.inbox import Message


def opened(family: Family, number: int, message: Message) -> tuple[Letter | None, Exception | None]:
    """Its letter if it has one, and else any reason to refuse it.

    Raises `Unreadable` for a message that newer code has checked, and so must be left to take.
    """
    try:
        return _letter(family, number, message), None
    except (Unreadable, TypeError) as error:
        if message.sender is None:
            why = f"a message to the run {family.id!r} cannot be read here: {error}"
            raise Unreadable(why) from None
        return None, error


def _letter(family: Family, number: int, message: Message) -> Letter | None:
    if message.body is None:  # it has gone back to its sender
        return None
    machine, target = family.machine, message.target
    signal = codec_of(machine).loads(message.body)
    if message.kind == "call":
        return target, Call(signal.message, Caller(number, target))
    if message.sender is not None and (run := family.runs.get(target)):
        blueprint(machine).check_message(signal.message, run.frames[0].place.flow)
    return None if log_unwanted_bounce(family, (target, signal)) else (target, signal)
