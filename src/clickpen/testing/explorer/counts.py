"""The counts that an invariant reads, such as `started("pay")`, and how much of them matters.

A count grows with every round, so no search could close if it were part of a situation's identity.
But an invariant mostly compares counts with a number or with each other. Then only their difference
matters, or only their values up to that number. Any other use makes a count exact.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any, TypeAlias

from clickpen.testing.explorer.precision import Precision
from clickpen.testing.simulation import Simulation

Terms: TypeAlias = tuple[tuple[int, float], ...]  # each query's index, and its coefficient


class Comparisons:
    """The sums of counts that have been compared, each with the value above which it is alike."""

    def __init__(self, precision: Precision) -> None:
        self.queries: list[tuple[str, Any]] = []
        self._ceilings: dict[Terms, float] = {}
        self._precision = precision

    def count(self, query: tuple[str, Any], value: int) -> Count:
        count = Count(self, {self.queries.index(query): 1}, 0, value)
        return count if "counts" not in self._precision.exact else count.made_exact()

    def note(self, terms: dict[int, float], constant: float) -> None:
        """Note a comparison of a sum of counts and a constant with zero."""
        key = tuple(sorted((index, factor) for index, factor in terms.items() if factor))
        if key and key[0][1] < 0:
            key, constant = tuple((index, -factor) for index, factor in key), -constant
        only_grows = all(factor > 0 for _, factor in key)
        ceiling = -constant + 1 if only_grows else math.inf
        if key and ceiling > self._ceilings.get(key, -math.inf):
            self._ceilings[key] = ceiling
            self._precision.version += 1

    def key(self, sim: Simulation) -> tuple[float, ...]:
        values = [sim.count(*query) for query in self.queries]
        sums = (
            (sum(values[i] * f for i, f in terms), top) for terms, top in self._ceilings.items()
        )
        return tuple(float(min(total, top)) for total, top in sums)


class Count:
    """Acts as the number `value`, and notes how it is used."""

    def __init__(
        self, owner: Comparisons, terms: dict[int, float], constant: float, value: Any
    ) -> None:
        self._owner, self._terms, self._constant, self._value = owner, terms, constant, value

    def made_exact(self) -> Count:
        self._owner.note(
            self._terms, -math.inf if min(self._terms.values(), default=1) > 0 else math.inf
        )
        return self

    def _plus(self, other: object, sign: int) -> Any:
        if isinstance(other, int | float):
            other = Count(self._owner, {}, other, other)
        if not isinstance(other, Count):
            return self._exactly() + sign * other  # type: ignore[operator]
        indexes = self._terms | other._terms
        terms = {i: self._terms.get(i, 0) + sign * other._terms.get(i, 0) for i in indexes}
        constant, value = self._constant + sign * other._constant, self._value + sign * other._value
        return Count(self._owner, terms, constant, value)

    def _exactly(self) -> Any:
        return self.made_exact()._value

    def _compare(self, other: object, compare: Callable[[Any, Any], bool]) -> bool:
        if not isinstance(other, int | float | Count):
            return compare(self._exactly(), other)
        difference = self._plus(other, -1)
        self._owner.note(difference._terms, difference._constant)
        return compare(self._value, other._value if isinstance(other, Count) else other)

    def __add__(self, other: object) -> Any:
        return self._plus(other, 1)

    def __sub__(self, other: object) -> Any:
        return self._plus(other, -1)

    def __rsub__(self, other: object) -> Any:
        return (self * -1)._plus(other, 1)

    def __mul__(self, other: Any) -> Any:
        if not isinstance(other, int | float):
            return self._exactly() * other
        terms = {index: factor * other for index, factor in self._terms.items()}
        return Count(self._owner, terms, self._constant * other, self._value * other)

    __radd__, __rmul__ = __add__, __mul__

    def __bool__(self) -> bool:
        return self._compare(0, operator.ne)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._exactly(), name)


def _comparison(compare: Callable[[Any, Any], bool]) -> Callable[[Count, object], bool]:
    return lambda count, other: count._compare(other, compare)


def _exact_use(name: str) -> Callable[..., Any]:
    def use(count: Count, *args: Any) -> Any:
        plain = (arg._exactly() if isinstance(arg, Count) else arg for arg in args)
        return getattr(count._exactly(), name)(*plain)

    return use


for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    setattr(Count, f"__{_name}__", _comparison(getattr(operator, _name)))
for _name in ("int", "index", "float", "hash", "repr", "str", "format", "neg", "abs", "round"):
    setattr(Count, f"__{_name}__", _exact_use(f"__{_name}__"))
for _name in ("mod", "floordiv", "truediv", "pow", "divmod", "and", "or", "xor"):
    setattr(Count, f"__{_name}__", _exact_use(f"__{_name}__"))
    setattr(Count, f"__r{_name}__", _exact_use(f"__r{_name}__"))
