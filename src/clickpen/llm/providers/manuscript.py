"""A request's messages as JSON, each written once in a loop of tool calls. Nothing here does I/O.

A reply that calls tools is soon followed by a request for the same chain and a little more. So its
manuscript is left on the chain that was sent, and that next request takes it over and adds to it.
Any other request starts with an empty one, and sends the same bytes. A manuscript has one owner at
a time, and a chain that ends in an answer holds none.
"""

import json
from collections.abc import Callable, Iterable, Mapping
from typing import Self

from clickpen.llm.chain import Chain
from clickpen.llm.errors import ModelError
from clickpen.llm.messages import Assistant, Message, Reply
from clickpen.llm.providers.history import Fingerprint, Media, call_ids, portable

_ENCODER = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), allow_nan=False)


class Manuscript:
    """`before` is the fingerprint of the `items`, and `taken` has the ids of the chain's calls."""

    def __init__(self, setting: tuple[object, ...], before: Fingerprint) -> None:
        self.items: list[bytes] = []
        self.before = before
        self.taken: set[str] = set()
        self._setting = setting
        self._sent_ids: set[str] = set()

    @classmethod
    def of(
        cls,
        chain: Chain,
        media: Media,
        who: str,
        before: Fingerprint,
        origin: str = "",
        own: Callable[[Assistant], object] = lambda _: False,
    ) -> tuple[Self, list[Message]]:
        """A manuscript, and the `portable` messages that it lacks.

        How those are written may depend on nothing but `media`, `who`, `before` and `origin`.
        """
        setting = media, who, str(before), origin
        manuscript, lacking = chain.messages.take_memo()
        # Two messages of the user's would have been joined, so a reply must come between.
        replied = lacking and isinstance(lacking[0], Assistant) and lacking[0].calls
        if not (replied and isinstance(manuscript, cls) and manuscript._setting == setting):
            manuscript, lacking = cls(setting, before), list(chain)
        manuscript.taken |= call_ids(lacking)
        return manuscript, portable(lacking, media, who, own, manuscript._sent_ids)

    def answered(self, chain: Chain, reply: Reply) -> Reply:
        """Give up the manuscript, which now has all of this chain."""
        if reply.message.calls:
            chain.messages.leave_memo(self)
        return reply


def encoded(value: object) -> bytes:
    """As JSON, which bytes are already."""
    if isinstance(value, bytes):
        return value
    try:
        # Text from a file name or a terminal can hold lone surrogates, which UTF-8 cannot.
        return _ENCODER.encode(value).encode(errors="replace")
    except ValueError as error:
        failure = ModelError(f"the request is not JSON ({error}): check the tools' defaults")
    raise failure


def array(items: Iterable[bytes]) -> bytes:
    return b"[%b]" % b",".join(items)


def content(body: Mapping[str, object]) -> bytes:
    """A whole request, whose fields may have been written already."""
    return b"{%b}" % b",".join(b"%b:%b" % (encoded(name), encoded(body[name])) for name in body)
