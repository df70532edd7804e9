"""The error for an optional dependency that is not installed."""

from collections.abc import Iterator
from contextlib import contextmanager


class MissingExtra(ModuleNotFoundError):
    """A part of clickpen was imported without its extra."""


def missing_extra_message(what: str, extra: str, error: ModuleNotFoundError) -> str:
    """Return the message. Its command suits any install, as pip reads the installed extras."""
    return (
        f"{what} needs the {extra!r} extra ({error.name} is not installed): "
        f'run pip install "clickpen[{extra}]"'
    )


@contextmanager
def requires_extra(extra: str, what: str) -> Iterator[None]:
    """Turn a `ModuleNotFoundError` in the block into a `MissingExtra` that names the extra."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise MissingExtra(missing_extra_message(what, extra, error), name=error.name) from None
