"""Errors keep their class, attributes and text when they are pickled or copied."""

import copy
import pickle
from dataclasses import dataclass

import pytest

from clickpen import Crashed, Failure, Raised
from clickpen.core import errors
from clickpen.supervision import TooManyRestarts


class Throttled(ConnectionError):
    retry_after = 3


class Declined(Failure):
    def __init__(self, card, *, code):
        super().__init__(f"{card} was declined with {code}")
        self.card, self.code = card, code


@dataclass(frozen=True)
class Frozen(Failure):
    code: int


FOREIGN = errors.as_raised(Throttled("slow down"))
CRASH = {"machine": "Door", "state": "shut", "event": "Cast()", "error": FOREIGN}
WITH_FIELDS = [
    FOREIGN,
    errors.as_raised(Exception("no built-in base")),
    Raised("OSError", "made by hand"),
    Raised(type="Mine", message="by keyword", retry_after=2),
    Crashed(**CRASH, origin="Lock.open crashed on init", recent=("a", "b")),
    errors.OffEdge(**CRASH),
    errors.Suspended(error=Crashed(**CRASH), parked=True),
    Declined("visa", code=51),
    Frozen(code=7),
]
WITH_A_MESSAGE = [
    cls("why")
    for cls in (*vars(errors).values(), TooManyRestarts)
    if isinstance(cls, type) and issubclass(cls, Exception)
    if cls not in map(type, WITH_FIELDS)
]
COPIERS = [copy.copy, copy.deepcopy, lambda error: pickle.loads(pickle.dumps(error))]


def contents(value):
    if not isinstance(value, Exception):
        return value
    return type(value), value.args, str(value), {k: contents(v) for k, v in vars(value).items()}


@pytest.mark.parametrize("copier", COPIERS, ids=["copy", "deepcopy", "pickle"])
@pytest.mark.parametrize("error", WITH_FIELDS + WITH_A_MESSAGE, ids=lambda e: type(e).__name__)
def test_a_copy_has_the_same_class_attributes_and_text(error, copier):
    assert contents(copier(error)) == contents(error)


@pytest.mark.parametrize("copier", COPIERS, ids=["copy", "deepcopy", "pickle"])
def test_a_copy_keeps_its_notes(copier):
    for error in (Declined("visa", code=51), errors.as_raised(Throttled("slow down"))):
        error.add_note("in the nightly batch")
        assert copier(error).__notes__ == ["in the nightly batch"]
