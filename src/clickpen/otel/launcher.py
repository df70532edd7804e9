"""The entry point that `opentelemetry-instrument` loads."""

from clickpen.otel import instrument


class Instrumentor:
    def instrument(self, **options: object) -> None:
        instrument()
