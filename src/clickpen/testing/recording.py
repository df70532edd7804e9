"""`recorded`: a real model's replies, kept in a file and given again.

A request gets the first unused exchange with the same content, so order among requests that differ
does not matter. Nothing is sent or written unless the caller asks for that.
"""

from __future__ import annotations

import asyncio
import os
import re
import time
from collections.abc import Collection, Iterable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import replace
from pathlib import Path
from typing import Any

from clickpen.core.errors import explain
from clickpen.llm.errors import ModelError
from clickpen.llm.local.model import LocalModel
from clickpen.llm.messages import Reply
from clickpen.llm.model import Model
from clickpen.llm.providers.service import Served
from clickpen.testing import exchanges
from clickpen.testing.clock import VirtualTimeLoop
from clickpen.testing.comparison import ABSENT, Comparer, Difference, report
from clickpen.testing.exchanges import Exchange
from clickpen.testing.interception import Asking, Complaint, Watch, diverted, intercepted
from clickpen.testing.trial import Handouts

_SECRET_NAME = re.compile("KEY|TOKEN|SECRET|PASSWORD", re.IGNORECASE)
_SHORTEST_SECRET = 16  # characters; a shorter value, such as "postgres", is likely to be a word too
_PATIENCE = 10  # seconds more for a request to be cancelled, if it was so in the recording
_HOW = "record it with pytest --clickpen-record, or with recorded(path, record=True)"

_INSIDE: ContextVar[bool] = ContextVar("clickpen recording", default=False)


def recorded(
    path: str | os.PathLike[str], *, record: bool = False, models: Iterable[type[Model]] = ()
) -> AbstractContextManager[None]:
    """In a `with` block, every model that has a name answers from this file.

    Raises `AssertionError` at the end if a request was not in the file, or one in it was not made.

    Args:
        record: Ask the real models instead, and write the file if the block ends without an error.
        models: Your own subclasses of `Model`, to treat likewise.
    """
    return _Session(Path(path), record, {*map(_sender, models)} - {Served, LocalModel})


class _Session(Watch):
    def __init__(self, path: Path, record: bool, own: Iterable[type[Model]]) -> None:
        super().__init__(intercepted(self.answer), *(diverted(cls, self.answer) for cls in own))
        self._path, self._record = path.absolute(), record
        self._name = os.path.relpath(path) if self._path.is_relative_to(Path.cwd()) else str(path)
        self._exchanges = exchanges.load(path) if path.exists() and not record else []
        self._given, self._used, self._asked = Handouts(), set[int](), 0
        self._secrets: list[str] = []

    async def answer(self, asking: Asking) -> Reply:
        if _INSIDE.get():  # a model of the user's own asks another
            return await asking.send()
        holders = asking.model, getattr(asking.model, "_client", None)
        keys = (getattr(each, name, None) for each in holders for name in ("_api_key", "api_key"))
        self._learn([*keys, *(os.environ[n] for n in os.environ if _SECRET_NAME.search(n))])
        request, known = exchanges.request_of(asking, self._hide), len(self._exchanges)
        self._asked += 1
        number = self._given.take(lambda taken: self._choose(request, taken))
        self._used.add(number)
        if number == known:
            return await self._ask(asking, self._exchanges[number])
        if self._exchanges[number]["request"] != request:  # a task asks otherwise after a crash
            raise self.complain(self._mismatch(request, [self._exchanges[number]]))
        if self._record and not self._exchanges[number].keys() & {"reply", "error"}:
            return await self._ask(asking, self._exchanges[number])
        return await self._replay(asking, self._exchanges[number])

    def finish(self) -> None:
        __tracebackhide__ = True
        if self._record and (self._exchanges or self._path.exists()):
            exchanges.save(self._path, exchanges.hidden(self._exchanges, self._hide))
        elif unused := [n for n in range(len(self._exchanges)) if n not in self._used]:
            last = self._exchanges[unused[0]]["request"]["messages"][-1:]
            raise Complaint(
                f"{len(unused)} of the {len(self._exchanges)} requests in {self._name} were not "
                f"made. The first is number {unused[0] + 1}, which ends with {last!r:.200}.\n"
                f"If that is intended, {_HOW}."
            )

    def _choose(self, request: dict[str, Any], taken: Collection[int]) -> int:
        left = {n: each for n, each in enumerate(self._exchanges) if n not in taken}
        for number, exchange in left.items():
            if exchange["request"] == request:
                return number
        if not self._record:
            raise self.complain(self._mismatch(request, list(left.values())))
        self._exchanges.append({"request": request})
        return len(self._exchanges) - 1

    async def _ask(self, asking: Asking, exchange: Exchange) -> Reply:
        pieces: list[str] = []

        def relay(text: str) -> None:
            pieces.append(text)
            if asking.on_text:
                asking.on_text(text)

        outcome: Reply | ModelError | None = None
        began, inside = time.monotonic(), _INSIDE.set(True)
        try:
            outcome = await replace(asking, on_text=relay).send()
            return outcome
        except ModelError as error:
            outcome = error
            raise
        except Exception as error:
            self.complain(f"only a ModelError can be recorded, not {self._hide(explain(error))}")
            raise
        finally:
            _INSIDE.reset(inside)
            exchange.pop("streamed", None)  # of an earlier try that a crash cut off
            exchange.update(exchanges.outcome_of(outcome, pieces, self._hide))
            exchange["seconds"] = round(time.monotonic() - began, 2)

    async def _replay(self, asking: Asking, exchange: Exchange) -> Reply:
        """On virtual time it takes as long as it did, so replies keep their order."""
        virtual = isinstance(asyncio.get_running_loop(), VirtualTimeLoop)
        pieces, seconds = exchanges.pieces_of(exchange), exchange.get("seconds", 0)
        for piece in pieces:
            await asyncio.sleep(0)
            if asking.on_text:
                asking.on_text(piece)
        if exchange.keys() & {"reply", "error"}:
            await asyncio.sleep(seconds * virtual)
            return exchanges.reply_of(exchange)
        await asyncio.sleep(seconds + _PATIENCE)
        raise self.complain(
            f"a request in {self._name} was cancelled after {seconds:g} s, and now it is not.\n"
            f"If that is intended, {_HOW}."
        )

    def _mismatch(self, request: dict[str, Any], left: list[Exchange]) -> str:
        asked = f"request {self._asked}, to {request['model']},"
        if not self._path.exists():
            return f"there is no recording {self._name} for {asked} and nothing was sent: {_HOW}"
        if left:
            nearest = min((_differences(each["request"], request) for each in left), key=len)
            lines = ["It differs from the nearest there in:", *report(nearest, "recorded", "now")]
        else:
            lines = [f"All those have been used. It ends with {request['messages'][-1]!r:.200}"]
        told = "\n  ".join(lines)
        return f"{asked} is not in {self._name}. {told}\nIf that is intended, {_HOW}."

    def _hide(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, "***")
        return text

    def _learn(self, values: Iterable[object]) -> None:
        """Line by line, as texts are kept. The longest go first, since one may hold another."""
        lines = (line.strip() for v in values if isinstance(v, str) for line in v.splitlines())
        found = {line for line in lines if len(line) >= _SHORTEST_SECRET}
        self._secrets = sorted({*self._secrets, *found}, key=lambda line: (-len(line), line))


def _differences(old: dict[str, Any], new: dict[str, Any]) -> list[Difference]:
    before, after, comparer = exchanges.flattened(old), exchanges.flattened(new), Comparer()
    found = [
        difference
        for name in before | after
        for difference in comparer.differences(
            name, before.get(name, ABSENT), after.get(name, ABSENT)
        )
    ]
    return [each for each in found if not each.where.startswith("the order")] or found


def _sender(cls: type[Model]) -> type[Model]:
    """The class whose `request` this one uses."""
    if not (isinstance(cls, type) and issubclass(cls, Model)):
        raise TypeError(f"models are subclasses of Model, as in models=[{type(cls).__name__}]")
    return next(base for base in cls.__mro__ if "request" in vars(base))
