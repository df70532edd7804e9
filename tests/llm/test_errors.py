"""Every public error survives pickle and copy, so that it can leave a process pool."""

import copy
import pickle

import pytest

from clickpen import Chain, llm

ERRORS = [
    llm.ModelError("it failed"),
    llm.ModelUnavailable("it is busy", retry_after=2.5),
    llm.ChainTooLong("it is too long"),
    llm.ModelRefused("it refused"),
    llm.InvalidOutput("it was empty", Chain("Be brief.").user("Hello")),
    llm.UnsendableChain("no result yet"),
    llm.StageFailed("draft", llm.InvalidOutput("it was empty", Chain().user("Hello"))),
    llm.NoMajority(["a", "b"], [llm.ModelUnavailable("it is busy", retry_after=1)]),
]


def contents(value):
    """Return a value in a form that compares errors by what they hold."""
    if isinstance(value, Exception):
        return type(value), str(value), value.args, {k: contents(v) for k, v in vars(value).items()}
    return [*map(contents, value)] if isinstance(value, list) else value


def pickled(error):
    return pickle.loads(pickle.dumps(error))


@pytest.mark.parametrize("duplicate", [pickled, copy.copy, copy.deepcopy])
@pytest.mark.parametrize("error", ERRORS, ids=lambda error: type(error).__name__)
def test_an_error_keeps_its_message_attributes_and_notes(error, duplicate):
    error.add_note("a note")
    assert contents(duplicate(error)) == contents(error)


def test_every_public_error_is_covered():
    public = (getattr(llm, name) for name in llm.__all__)
    errors = {value for value in public if isinstance(value, type) and issubclass(value, Exception)}
    assert errors == {type(error) for error in ERRORS}
