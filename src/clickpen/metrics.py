"""The list of metrics, and their Prometheus text. `clickpen.otel` reports the same list."""

from collections.abc import Iterator
from typing import Literal, NamedTuple, TypeAlias

from clickpen.llm.counters import model_counters
from clickpen.runtime.measures import BUCKETS, COMMIT_SECONDS
from clickpen.runtime.process import Host
from clickpen.store import Store, StoreError

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"


class Metric(NamedTuple):
    name: str  # as in OpenTelemetry, from which the name in Prometheus follows
    kind: Literal["gauge", "counter", "histogram"]
    unit: str
    help: str

    @property
    def prometheus_name(self) -> str:
        unit = "_seconds" if self.unit == "s" else ""
        return self.name.replace(".", "_") + unit + ("_total" if self.kind == "counter" else "")


Sample: TypeAlias = tuple[Metric, dict[str, str], float]

UP = Metric("clickpen.store.up", "gauge", "", "1 if the store answered, else 0.")
RUNS = Metric("clickpen.runs", "gauge", "{run}", "The store's runs, by status.")
OVERDUE = Metric("clickpen.overdue", "gauge", "s", "The longest that a run waits for a worker.")
HELD = Metric("clickpen.worker.runs", "gauge", "{run}", "The runs that this process holds.")
COMMIT = Metric("clickpen.commit", "histogram", "s", "The time from a step to its commit.")
REPLIES = Metric("clickpen.model.replies", "counter", "{reply}", "Replies from models.")
TOKENS = Metric("clickpen.model.tokens", "counter", "{token}", "Tokens. Input includes cached.")
COST = Metric("clickpen.model.dollars", "counter", "{USD}", "The cost of replies with a price.")
REFUSED = Metric("clickpen.rate_limit.errors", "counter", "{request}", "Requests that got a 429.")
WAITS = Metric("clickpen.rate_limit.waits", "counter", "{request}", "Requests that were held back.")
WAITED = Metric("clickpen.rate_limit.wait", "counter", "s", "How long requests were held back.")

STORE_METRICS = UP, RUNS, OVERDUE, HELD
MODEL_METRICS = REPLIES, TOKENS, COST, REFUSED, WAITS, WAITED


async def store_samples(store: Store, host: Host | None) -> list[Sample]:
    samples: list[Sample] = []
    try:
        stats = await store._stats()
    except (StoreError, TimeoutError):
        return [(UP, {}, 0)]
    samples += [(RUNS, {"status": status}, count) for status, count in stats.runs.items()]
    if stats.overdue is not None:  # Temporal has neither.
        samples += [(OVERDUE, {}, stats.overdue), (HELD, {}, len(host.processes) if host else 0)]
    return [(UP, {}, 1), *samples]


def model_samples() -> Iterator[Sample]:
    for model, counted in model_counters().items():
        labels = {"model": model}
        yield REPLIES, labels, counted.replies
        yield TOKENS, labels | {"type": "input"}, counted.input_tokens
        yield TOKENS, labels | {"type": "output"}, counted.output_tokens
        yield TOKENS, labels | {"type": "cached"}, counted.cached_tokens
        yield COST, labels, counted.dollars
        yield REFUSED, labels, counted.rate_limit_errors
        yield WAITS, labels, counted.rate_limit_waits
        yield WAITED, labels, counted.rate_limit_wait_seconds


async def prometheus_text(store: Store, host: Host | None) -> str:
    samples, lines = [*await store_samples(store, host), *model_samples()], []
    for metric in (*STORE_METRICS, *MODEL_METRICS, COMMIT):
        name = metric.prometheus_name
        lines += [f"# HELP {name} {metric.help}", f"# TYPE {name} {metric.kind}"]
        lines += [_line(name, labels, value) for of, labels, value in samples if of is metric]
    counts, total = COMMIT_SECONDS.read()
    for bound, count in zip([*map(str, BUCKETS), "+Inf"], counts, strict=True):
        lines.append(_line(f"{name}_bucket", {"le": bound}, count))
    lines += [_line(f"{name}_sum", {}, total), _line(f"{name}_count", {}, counts[-1])]
    return "\n".join(lines) + "\n"


_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "\n": "\\n"})


def _line(name: str, labels: dict[str, str], value: float) -> str:
    pairs = ",".join(f'{key}="{text.translate(_ESCAPES)}"' for key, text in labels.items())
    return f"{name}{{{pairs}}} {value}" if pairs else f"{name} {value}"
