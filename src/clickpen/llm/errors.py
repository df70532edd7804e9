"""The errors of a model request. Each message is one line, says what to do, and holds no key."""

from clickpen.core.errors import reduce_error
from clickpen.extras import missing_extra_message

# This ends the message of a refusal whose cause is unknown. A message is kept by every store.
UNKNOWN_CAUSE = "check the model's options, the tools and the chain"


class ModelError(Exception):
    """A request failed, and would fail again."""

    __reduce__ = reduce_error


class ModelUnavailable(ModelError):
    """A request failed but may succeed later: a lost connection, a rate limit, an overload."""

    __slots__ = ("_is_rate_limit",)  # As a slot, it is not among the attributes that are stored.
    _is_rate_limit: bool

    def __init__(self, message: str, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.retry_after = retry_after

    def _asks_to_slow_down(self) -> bool:
        """Return True for a provider's 429, and for any error that says how long to wait."""
        return getattr(self, "_is_rate_limit", getattr(self, "retry_after", None) is not None)


class ChainTooLong(ModelError):
    """The request exceeds the model's context window or the server's size limit."""


class ModelRefused(ModelError):
    """The model, or a content filter, declined to answer."""


def missing_extra(extra: str, error: ModuleNotFoundError) -> ModelError:
    alternative = ", or name another model, such as openai:NAME" if extra == "local" else ""
    return ModelError(missing_extra_message("this model", extra, error) + alternative)
