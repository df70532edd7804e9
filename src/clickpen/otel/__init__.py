"""OpenTelemetry metrics, and spans for runs, states, model calls and tools."""

import os

from clickpen import tracing
from clickpen.extras import requires_extra

with requires_extra("otel", "tracing"):
    from opentelemetry.metrics import MeterProvider
    from opentelemetry.trace import TracerProvider

    from clickpen.otel import meter
    from clickpen.otel.tracer import OtelTracer

__all__ = ["instrument", "uninstrument"]

_CONTENT = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"


def instrument(
    tracer_provider: TracerProvider | None = None,
    *,
    content: bool | None = None,
    meter_provider: MeterProvider | None = None,
) -> None:
    """Report this process's metrics, and trace the runs, model calls and tools that start later.

    Args:
        tracer_provider: By default the global one, which may be set later.
        content: If True, spans have messages, tools' arguments and results, and errors' text. The
            default comes from OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT.
        meter_provider: By default the global one, which may be set later.
    """
    if content is None:
        content = os.environ.get(_CONTENT, "").lower() in ("true", "span_only", "span_and_event")
    if not isinstance(content, bool):  # The string "false" must not turn content on.
        raise TypeError(f"content is True or False, not {content!r}")
    tracing.tracer = OtelTracer(tracer_provider, content)
    meter.start(meter_provider)


def uninstrument() -> None:
    """Trace nothing that starts from now on, and report no more metrics."""
    tracing.tracer = None
    meter.stop()
