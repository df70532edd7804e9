"""How a contender is checked and timed."""

import pkgutil

from benchmarks.react.trial import checked
from benchmarks.timing import Figures, repeated

MODEL = "gpt-4o"


async def timed(function: str, url: str, turns: int) -> Figures:
    run = pkgutil.resolve_name(function)(url, turns)
    return await repeated(lambda: checked(run, turns))
