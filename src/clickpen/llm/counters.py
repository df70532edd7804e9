"""Process-wide counters of what each model has used and waited for. A metrics endpoint reads them.

The counters only grow, and any thread may add to them or read them.
"""

import threading
from collections import defaultdict
from dataclasses import dataclass, replace

from clickpen.llm.messages import Usage


@dataclass(slots=True)
class ModelCounters:
    """One model's totals since the process started. `input_tokens` includes `cached_tokens`."""

    replies: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    dollars: float = 0.0  # A reply with no known price adds nothing.
    rate_limit_errors: int = 0  # requests that the provider refused, such as with a 429
    rate_limit_waits: int = 0  # requests that were held back before they were sent
    rate_limit_wait_seconds: float = 0.0


_counters: defaultdict[str, ModelCounters] = defaultdict(ModelCounters)
_lock = threading.Lock()


def model_counters() -> dict[str, ModelCounters]:
    """Return a copy of the counters, by each model's name, such as `openai:gpt-5`."""
    with _lock:
        return {model: replace(counters) for model, counters in _counters.items()}


def count_reply(model: str, usage: Usage) -> None:
    with _lock:
        counters = _counters[model]
        counters.replies += 1
        counters.input_tokens += usage.input_tokens
        counters.output_tokens += usage.output_tokens
        counters.cached_tokens += usage.cached_tokens
        counters.dollars += usage.dollars or 0


def count_rate_limit_error(model: str) -> None:
    with _lock:
        _counters[model].rate_limit_errors += 1


def count_rate_limit_wait(model: str, seconds: float) -> None:
    with _lock:
        counters = _counters[model]
        counters.rate_limit_waits += 1
        counters.rate_limit_wait_seconds += seconds
