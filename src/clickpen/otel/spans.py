"""Starting and ending a span. An error's text can quote any message, so it counts as content."""

import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.metadata import version
from typing import Any

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.trace import Span, SpanKind, StatusCode, TracerProvider

from clickpen.core.errors import explain, kinds


class Spans:
    def __init__(self, provider: TracerProvider | None, content: bool) -> None:
        self._tracer = trace.get_tracer("clickpen", version("clickpen"), provider)
        self.content = content

    def start(
        self,
        name: str,
        parent: Context | None,
        attributes: Mapping[str, Any],
        kind: SpanKind = SpanKind.INTERNAL,
    ) -> Span:
        """Without a parent, under the current span. Attributes that are None are left out."""
        given = {key: encodable(value) for key, value in attributes.items() if value is not None}
        return self._tracer.start_span(encodable(name), parent, kind, given)

    @contextmanager
    def around(self, span: Span, failures: type[BaseException] = BaseException) -> Iterator[Span]:
        """Make a span the current one, and end it."""
        with trace.use_span(span, True, record_exception=False, set_status_on_exception=False):
            try:
                yield span
            except failures as error:
                self.blame(span, error)
                raise

    def blame(self, span: Span, error: BaseException) -> None:
        kind, told = kinds(error)[0], self.content and span.is_recording()
        span.set_attribute("error.type", kind)
        span.set_status(StatusCode.ERROR, encodable(explain(error)) if told else None)
        if told:
            stack = encodable("".join(traceback.format_exception(error)))
            span.add_event("exception", {"exception.type": kind, "exception.stacktrace": stack})


def encodable(value: Any) -> Any:
    """A lone surrogate, which a file's name can have, would cost an exporter its whole batch."""
    return value.encode(errors="replace").decode() if isinstance(value, str) else value
