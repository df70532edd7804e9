"""How a request to a model fails. A message is one line, says what to do, and holds no key."""

from clickpen.extras import advice


class ModelError(Exception):
    """A request failed, and would fail again."""


class ModelUnavailable(ModelError):
    """A request failed in a way that may pass: a lost connection, a rate limit, an overload."""

    def __init__(self, message: str, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class ChainTooLong(ModelError):
    """The request is more than the model's context, or its server, takes."""


class ModelRefused(ModelError):
    """The model, or a content filter, declined to answer."""


def missing_extra(extra: str, error: ModuleNotFoundError) -> ModelError:
    """The error for a model whose extra is not installed."""
    other = ", or name another model, such as openai:NAME" * (extra == "local")
    return ModelError(advice("this model", extra, error) + other)
