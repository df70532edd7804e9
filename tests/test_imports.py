"""An import loads only what its names need."""

import ast
import inspect
import subprocess
import sys
from importlib import import_module

import pytest

import clickpen


@pytest.mark.parametrize(
    ("names", "unwanted"),
    [
        ("Machine, goto, state", "asyncio clickpen.core.engine clickpen.flows clickpen.llm"),
        ("Runtime", "clickpen.flows clickpen.llm.chain clickpen.store"),
        ("ReAct, tool", "clickpen.core.blueprint clickpen.flows.router clickpen.runtime griffe"),
        ("ReAct, tool", "asyncio clickpen.core.effects clickpen.core.signals logging"),
    ],
)
def test_an_import_loads_no_more_than_it_needs(names, unwanted):
    program = f"import sys; from clickpen import {names}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert {"pydantic", *unwanted.split()} & set(loaded) == set()


def test_a_scripted_model_does_not_load_the_explorer():
    program = "import sys; from clickpen.testing import ScriptedModel; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert {"clickpen.testing.explorer", "clickpen.store"} & set(loaded) == set()


def test_names_that_load_on_use_are_listed_and_found():
    program = "import clickpen.core; clickpen.core.effects.StartTask; print(*dir(clickpen))"
    listed = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert set(clickpen.__all__) <= set(listed)


@pytest.mark.parametrize(
    "package", ["clickpen", "clickpen.core", "clickpen.flows", "clickpen.testing"]
)
def test_a_lazy_name_is_the_one_that_type_checkers_see(package):
    module = import_module(package)
    for node in ast.walk(ast.parse(inspect.getsource(module))):
        for alias in node.names if isinstance(node, ast.ImportFrom) else ():
            assert getattr(module, alias.name) is getattr(import_module(node.module), alias.name)
