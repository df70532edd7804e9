"""OpenTelemetry spans for runs, states, model calls and tools, by the GenAI conventions."""

import os

from clickpen import tracing
from clickpen.extras import needing

with needing("otel", "tracing"):
    from opentelemetry.trace import TracerProvider

    from clickpen.otel.tracer import Tracer

__all__ = ["instrument", "uninstrument"]

_CONTENT = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"


def instrument(
    tracer_provider: TracerProvider | None = None, *, content: bool | None = None
) -> None:
    """Trace the runs, model calls and tools that start from now on, in this whole process.

    Args:
        tracer_provider: By default the global one, which may be set later.
        content: Whether spans have messages, tools' arguments and results, and errors' text. By
            default only if OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT asks for that.
    """
    if content is None:
        content = os.environ.get(_CONTENT, "").lower() in ("true", "span_only", "span_and_event")
    if not isinstance(content, bool):  # the text "false" must not turn it on
        raise TypeError(f"content is True or False, not {content!r}")
    tracing.tracer = Tracer(tracer_provider, content)


def uninstrument() -> None:
    """Trace nothing that starts from now on."""
    tracing.tracer = None
