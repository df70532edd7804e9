"""An import loads only what its names need."""

import subprocess
import sys

import pytest

import clickpen


@pytest.mark.parametrize(
    ("names", "unwanted"),
    [
        ("Machine, goto, state", "asyncio clickpen.core.engine clickpen.flows clickpen.llm"),
        ("Runtime", "clickpen.flows clickpen.llm.chain clickpen.store"),
        ("ReAct, tool", "clickpen.core.engine clickpen.flows.router clickpen.runtime griffe"),
    ],
)
def test_an_import_loads_no_more_than_it_needs(names, unwanted):
    program = f"import sys; from clickpen import {names}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert {"pydantic", *unwanted.split()} & set(loaded) == set()


def test_names_that_load_on_use_are_listed_and_found():
    program = "import clickpen.core; clickpen.core.effects.StartTask; print(*dir(clickpen))"
    listed = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert set(clickpen.__all__) <= set(listed)
