"""What a user is told when an optional dependency is not installed."""

from collections.abc import Iterator
from contextlib import contextmanager


class MissingExtra(ModuleNotFoundError):
    """A part of clickpen was imported without its extra."""


def advice(what: str, extra: str, error: ModuleNotFoundError) -> str:
    """The command works however clickpen was installed, since pip reads that copy's extras."""
    return (
        f"{what} needs the {extra!r} extra ({error.name} is not installed): "
        f'run pip install "clickpen[{extra}]"'
    )


@contextmanager
def needing(extra: str, what: str) -> Iterator[None]:
    """Around the imports of an extra's packages."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise MissingExtra(advice(what, extra, error), name=error.name) from None
