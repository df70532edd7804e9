"""The options of a run: as a caller writes them, and as the plain data that a run reads."""

from dataclasses import dataclass
from datetime import timedelta
from typing import TypedDict

from clickpen.core.retry import Retry


class Options(TypedDict, total=False):
    """What `run`, `cmd` and `Command` take by keyword. docs/stateless.md explains each."""

    apply_state: bool
    strict: bool
    timeout: float | timedelta | None
    retry: bool | Retry
    max_retries: int
    backoff: float | timedelta


@dataclass(frozen=True, slots=True)
class Settings:
    apply_state: bool = True
    strict: bool = False
    timeout: float | None = None
    retry: Retry | None = None


def settle(options: Options) -> Settings:
    """Check the options, and make one policy of `retry`, `max_retries` and `backoff`."""
    for name in options.keys() - Options.__optional_keys__:
        known = ", ".join(["runner", *Options.__annotations__])
        raise TypeError(f"there is no option {name!r}. The options are: {known}")
    timeout = options.get("timeout")
    seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    if seconds is not None and not (isinstance(seconds, int | float) and seconds > 0):
        raise ValueError(f"timeout is seconds above zero, a timedelta or None, not {timeout!r}")
    retry = options.get("retry", "max_retries" in options or "backoff" in options)
    if not isinstance(retry, bool | Retry):
        raise TypeError(f"retry is True, False or a Retry: for a count, use max_retries={retry!r}")
    base = retry if isinstance(retry, Retry) else Retry()
    retries = options.get("max_retries", base.attempts - 1)
    if not (isinstance(retries, int) and retries >= 0):
        raise ValueError(f"max_retries is a whole number from 0, not {retries!r}")
    backoff = options.get("backoff", base.backoff)
    policy = Retry(retries + 1, backoff=backoff, max_wait=base.max_wait, on=base.on)
    apply_state, strict = options.get("apply_state", True), options.get("strict", False)
    return Settings(apply_state, strict, seconds, policy if retry else None)
