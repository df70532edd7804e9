"""Reports the metrics through OpenTelemetry, whose reader calls in from a thread of its own."""

import asyncio
import contextlib
from collections.abc import Iterator
from concurrent.futures import CancelledError
from functools import partial

from opentelemetry.metrics import CallbackOptions, MeterProvider, Observation, get_meter

from clickpen import metrics
from clickpen.metrics import Metric, Sample
from clickpen.runtime.measures import BUCKETS, COMMIT_SECONDS, OPEN_BACKENDS

LOOP_WAIT = 2.0  # seconds that a gauge waits for a runtime's loop and store

_enabled = False  # An instrument cannot be removed, so after `stop` it observes nothing.


def start(provider: MeterProvider | None) -> None:
    global _enabled
    meter, _enabled = get_meter("clickpen", meter_provider=provider), True
    for metric in (*metrics.STORE_METRICS, *metrics.MODEL_METRICS):
        args = metric.name, [partial(_observe, metric)], metric.unit, metric.help
        if metric.kind == "gauge":
            meter.create_observable_gauge(*args)
        else:
            meter.create_observable_counter(*args)
    name, _, unit, help = metrics.COMMIT
    commits = meter.create_histogram(name, unit, help, explicit_bucket_boundaries_advisory=BUCKETS)
    COMMIT_SECONDS.listener = commits.record


def stop() -> None:
    global _enabled
    _enabled, COMMIT_SECONDS.listener = False, None


def _observe(metric: Metric, options: CallbackOptions) -> list[Observation]:
    if not _enabled:
        return []
    samples = _store_samples() if metric in metrics.STORE_METRICS else metrics.model_samples()
    return [Observation(value, labels) for of, labels, value in samples if of is metric]


def _store_samples() -> Iterator[Sample]:
    """Ask each open runtime on its own loop, unless this call is blocking that loop."""
    current = None
    with contextlib.suppress(RuntimeError):
        current = asyncio.get_running_loop()
    for backend in list(OPEN_BACKENDS):
        host, store = backend.host, backend.store
        if host.loop is current or not host.loop.is_running():
            continue
        future = asyncio.run_coroutine_threadsafe(metrics.store_samples(store, host), host.loop)
        with contextlib.suppress(TimeoutError, CancelledError, RuntimeError):  # It may be closing.
            for metric, labels, value in future.result(LOOP_WAIT):
                yield metric, labels | {"store": store._label}, value
