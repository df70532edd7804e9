"""Decides when a model's next request may start. Nothing here waits, or reads a clock.

`AdaptivePace` learns a provider's rate from its refusals, as TCP's congestion control does. Headers
that state a limit are not used: they do not say how much of it other processes take.
`StatedPace` keeps to the limits that a user has given.
"""

import math
from bisect import bisect_left
from collections import deque
from dataclasses import dataclass

FIRST_BURST = 100  # requests that may start before the provider has had time to refuse any
ROUND = 0.5  # seconds in which a refusal is expected
MAX_BACKOFF = 15.0  # seconds of a pause, unless the provider asks for more

_CATCH_UP = 0.1  # Starts that a busy event loop has delayed by this many seconds are made up for.
_LONG_WAIT = 5.0  # A provider that asks for this many seconds is believed the first time.
_RECENT = 10.0  # seconds of attempts from which the accepted rate is measured
_MINUTE = 60.0


@dataclass(slots=True, eq=False)
class RequestAttempt:
    """One request that was sent. `tokens` is an estimate until its reply has come."""

    started: float
    tokens: float = 0
    number: int = 0
    refused: bool = False


class AdaptivePace:
    """The pace that a provider's refusals call for.

    It begins in slow start: each round allows twice the starts of the last, and each reply two
    more. Frequent refusals pause all requests. After the pause, starts are evenly spaced at just
    under the rate that was accepted. That rate grows slowly at first, and then ever faster, until
    there is another pause or it no longer limits anything.
    """

    def __init__(self) -> None:
        self.paused_until = -math.inf
        self._pauses = 0  # since the last reply
        self._round_end, self._round_starts, self._credit = -math.inf, 0, 0
        self._burst = FIRST_BURST
        self._rate: float | None = None  # starts a second after the last pause
        self._latest_rate = self._growth_time = 0.0
        self._longest_wait = 0.0  # The rate never falls far below one start in this time.
        self._next_start = -math.inf
        self._number = 0  # of the latest attempt
        # A cycle runs from the end of one pause to the end of the next.
        self._cycle_first, self._cycle_refused, self._paused_at = 1, 0, math.inf
        self._recent: deque[RequestAttempt] = deque()
        self._last_refused: deque[int] = deque(maxlen=8)

    def due(self, now: float) -> float:
        """Return the time from which the next request may start."""
        if now < self.paused_until:
            return self.paused_until
        if self._paused_at < math.inf:
            self._resume()
        if self._rate is not None:
            return self._next_start
        if now >= self._round_end:
            is_next_round = now < self._round_end + ROUND
            self._credit = max(self._burst, 2 * self._round_starts if is_next_round else 0)
            self._round_end, self._round_starts = now + ROUND, 0
        return now if self._credit > 0 else self._round_end

    def start(self, attempt: RequestAttempt) -> None:
        now = attempt.started
        self._number = attempt.number = self._number + 1
        self._credit, self._round_starts = self._credit - 1, self._round_starts + 1
        self._recent.append(attempt)
        while self._recent[0].started <= now - _RECENT:
            self._recent.popleft()
        if self._rate is not None:
            if (rate := self._rate_at(now)) < math.inf:
                self._latest_rate = rate
                self._next_start = max(self._next_start, now - _CATCH_UP) + 1 / rate
            else:
                self._rate = None

    def replied(self) -> None:
        self._credit, self._burst, self._pauses = self._credit + 2, FIRST_BURST, 0

    def idle(self) -> None:
        """Note that no request is left, so that those before do not make a refusal look rare."""
        if self._rate is None and self._paused_at == math.inf:
            self._new_cycle()

    def refused(
        self, attempt: RequestAttempt, now: float, retry_after: float | None, times: int
    ) -> float:
        """Note a request's refusal number `times`, and return when to send it again."""
        attempt.refused = True
        backoff = (0.05 if retry_after else 0.5) * 2 ** min(self._pauses, 10)
        # A pause lasts until the other requests on their way have had their refusals too.
        own = min(max(backoff, now - attempt.started), MAX_BACKOFF)
        until = now + max(retry_after or 0, own)
        self._longest_wait = max(self._longest_wait, retry_after or own)
        if attempt.number < self._cycle_first:  # The pace has changed since it was sent.
            return until
        self._cycle_refused += 1
        self._last_refused.append(attempt.number)
        if self._paused_at < math.inf:
            self.paused_until = max(self.paused_until, now + (retry_after or 0))
        elif times >= 3 or self._calls_for_pause(retry_after):
            self._paused_at, self.paused_until, self._pauses = now, until, self._pauses + 1
        else:
            return until
        return self.paused_until

    def _calls_for_pause(self, retry_after: float | None) -> bool:
        """Some providers refuse a few requests at any rate, and slowing down would not help."""
        last = self._last_refused
        if len(last) == last.maxlen and max(last) - min(last) < 2.5 * len(last):
            return True
        if (retry_after or 0) >= _LONG_WAIT:
            return True
        return self._refused_share() >= (0.2 if self._rate is None else 1)

    def _refused_share(self) -> float:
        return self._cycle_refused / (self._number - self._cycle_first + 1)

    def _rate_at(self, now: float) -> float:
        """The rate gains 5% in the growth time, and has gained fourfold in three times that."""
        assert self._rate is not None
        age = max(0, now - self.paused_until) / self._growth_time
        return math.inf if age > 6 else self._rate * math.pow(1.05, age**3)

    def _resume(self) -> None:
        pause, accepted_share = self.paused_until - self._paused_at, 1 - self._refused_share()
        if accepted_share:
            rate: float = max(1, self._most_accepted_in_a_second())
            # The more a pause costs, the longer the next one is put off.
            growth_time = min(max(10 * pause, 3), 30)
            if self._rate is None:  # A first estimate that is low may be far too low.
                self._rate, self._growth_time = 0.95 * rate, min(growth_time, max(rate, 3))
            else:
                rate = 0.95 * min(rate, self._latest_rate * accepted_share)
                self._rate = max(rate, 0.5 / max(self._longest_wait, 0.5))
                # It takes about 30 requests to tell that a rate is too high.
                self._growth_time = max(growth_time, 30 / self._rate)
        self._burst, self._round_end, self._next_start = 1, -math.inf, self.paused_until
        self._paused_at = math.inf
        self._new_cycle()

    def _most_accepted_in_a_second(self) -> int:
        """The last second would not do: a busy loop goes on sending before it reads a refusal."""
        times = [attempt.started for attempt in self._recent if not attempt.refused]
        return max((bisect_left(times, time + 1) - n for n, time in enumerate(times)), default=0)

    def _new_cycle(self) -> None:
        self._cycle_first, self._cycle_refused = self._number + 1, 0
        self._last_refused.clear()
        self._recent.clear()


class StatedPace:
    """Spaces requests evenly, and keeps the tokens of any 60 seconds within a limit."""

    def __init__(self) -> None:
        self._next_start = -math.inf
        self._last_minute: deque[RequestAttempt] = deque()
        self._tokens = 0.0  # of `_last_minute`
        self._extra = 1_000.0  # the mean of the latest replies' tokens, less their estimates
        self._has_measured = False

    def due(self, now: float, chain_tokens: int, tokens_per_minute: float | None) -> float:
        """Return the time at which to start, or to ask again. An outsize request goes alone."""
        window = self._last_minute
        while window and window[0].started + _MINUTE <= now:
            self._tokens -= (expired := window.popleft()).tokens
            expired.tokens = 0
        if window and self._tokens + self._expected(chain_tokens) > (tokens_per_minute or math.inf):
            return max(self._next_start, window[0].started + _MINUTE)
        return self._next_start

    def start(
        self, attempt: RequestAttempt, chain_tokens: int, requests_per_minute: float | None
    ) -> None:
        if requests_per_minute:
            now, interval = attempt.started, _MINUTE / requests_per_minute
            is_on_schedule = now <= self._next_start + _CATCH_UP
            self._next_start = (self._next_start if is_on_schedule else now) + interval
        if chain_tokens:
            attempt.tokens = self._expected(chain_tokens)
            self._tokens += attempt.tokens
            self._last_minute.append(attempt)

    def settle(self, attempt: RequestAttempt, chain_tokens: int, tokens: int) -> None:
        """Replace an attempt's estimate with the tokens that it used."""
        if attempt.tokens:  # It is still in the window.
            self._tokens += tokens - attempt.tokens
            attempt.tokens = tokens
        if chain_tokens and tokens:
            weight, self._has_measured = 0.1 if self._has_measured else 1, True
            self._extra += weight * (tokens - chain_tokens - self._extra)

    def _expected(self, chain_tokens: int) -> float:
        return max(chain_tokens + self._extra, chain_tokens / 2)
