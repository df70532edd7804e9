"""The errors of a model request. Each message is one line, says what to do, and holds no key."""

from typing import Any

from clickpen.extras import missing_extra_message


def reduce_error(error: BaseException) -> tuple[Any, ...]:
    """Pickle or copy an error without calling `__init__`, whose parameters are not its `args`."""
    return type(error).__new__, (type(error), *error.args), vars(error)


class ModelError(Exception):
    """A request failed, and would fail again."""

    __reduce__ = reduce_error


class ModelUnavailable(ModelError):
    """A request failed but may succeed later: a lost connection, a rate limit, an overload."""

    def __init__(self, message: str, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class ChainTooLong(ModelError):
    """The request exceeds the model's context window or the server's size limit."""


class ModelRefused(ModelError):
    """The model, or a content filter, declined to answer."""


def missing_extra(extra: str, error: ModuleNotFoundError) -> ModelError:
    """Return the error for a model whose extra is not installed."""
    alternative = ", or name another model, such as openai:NAME" if extra == "local" else ""
    return ModelError(missing_extra_message("this model", extra, error) + alternative)
