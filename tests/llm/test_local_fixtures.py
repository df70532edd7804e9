"""The real model that tests run on: `from tests.llm.test_local_fixtures import small_model`."""

import functools
import os

import pytest

from clickpen.llm.errors import ModelError
from clickpen.llm.names import load_model

SMALL = "HuggingFaceTB/SmolLM2-360M-Instruct"


def small_model() -> str:
    """The name of a small embedded model, which is downloaded and running.

    If it cannot be had, the calling test is skipped with the reason, or fails when `CI` is set.
    """
    if reason := _why_not():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
    return f"local:{SMALL}"


@functools.cache
def _why_not() -> str | None:
    try:
        load_model(f"local:{SMALL}").prepare()
    except ModelError as error:
        return str(error)
    return None
