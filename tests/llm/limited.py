"""Models that refuse requests as real providers do, each by one kind of limit."""

import asyncio
import math
import random
from collections import Counter

from clickpen import Model
from clickpen.llm import Assistant, ModelUnavailable, Reply, Usage


def now():
    return asyncio.get_running_loop().time()


class Limited(Model):
    """Answers in `latency` seconds, unless `wait` returns a Retry-After. 0 means none is sent."""

    def __init__(self, wait=lambda: None, latency=2, round_trip=0.05, tokens=0, **limits):
        super().__init__(**limits)
        self.wait, self.latency, self.round_trip, self.tokens = wait, latency, round_trip, tokens
        self.asked = []

    async def request(self, chain, tools, schema, on_text):
        self.asked.append(now())
        if (seconds := self.wait()) is not None:
            await asyncio.sleep(self.round_trip)
            raise ModelUnavailable("answered 429", retry_after=seconds)
        await asyncio.sleep(self.latency)
        return Reply(Assistant("hi"), Usage(1, self.tokens))


def window(most, seconds=1, retry_after=None):
    """A fixed window. By default it says how long is left of it."""
    counts = Counter()

    def wait():
        counts[index := now() // seconds] += 1
        if counts[index] > most:
            return math.ceil((index + 1) * seconds - now()) if retry_after is None else retry_after

    return wait


def bucket(rate, size, rounded=math.ceil):
    """A token bucket, as Anthropic's, which refills all the time."""
    level, last = size, 0

    def wait():
        nonlocal level, last
        level, last = min(size, level + (now() - last) * rate), now()
        if level < 1:
            return rounded((1 - level) / rate)
        level -= 1

    return wait


def at_random(share):
    chance = random.Random(1)
    return lambda: 1 if chance.random() < share else None
