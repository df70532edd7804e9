"""What `opentelemetry-instrument` finds through the package's entry point."""

from clickpen.otel import instrument


class Instrumentor:
    def instrument(self, **options: object) -> None:
        instrument()
