"""The public API is what api.txt lists, and all of it is promised for ever.

After a change that is meant, write the list again: `python -m tests.test_api`.
"""

import inspect
import re
from importlib import import_module
from pathlib import Path

import pytest

import clickpen
from clickpen.flows import ToolLoop, Wrapper

LIST = Path(__file__).with_name("api.txt")
PUBLIC = ["clickpen"] + [
    f"clickpen.{name}" for name in re.findall(r"`([a-z.]+)`", clickpen.__doc__)
]


def exported():
    for module in map(import_module, PUBLIC):
        for name in module.__all__:
            yield module.__name__, name, getattr(module, name)


def is_ours(value):
    return getattr(value, "__module__", "").startswith("clickpen.")


def parameters(function):
    """Their names, with `=` after those that may be left out."""
    bare = [
        each.replace(
            annotation=each.empty, default=each.empty if each.default is each.empty else ...
        )
        for each in inspect.signature(function).parameters.values()
        if each.name != "self" and not each.name.startswith("_")
    ]
    return str(inspect.Signature(bare)).replace("=Ellipsis", "=")


def describe(name, value):
    if inspect.ismodule(value):
        for inner, each in vars(value).items():
            if inspect.isclass(each) and each.__module__ == value.__name__:
                yield from describe(f"{name}.{inner}", each)
    elif inspect.isfunction(value):
        yield name + parameters(value)
    elif inspect.isclass(value):
        made = inspect.isfunction(value.__init__) and not issubclass(value, tuple)
        yield name + (parameters(value.__init__) if made else "")
        if value in (ToolLoop, Wrapper):  # Their own methods are public, for subclasses.
            for member, each in sorted(vars(value).items()):
                if not member.startswith("_") and inspect.isfunction(each):
                    yield f"{name}.{member}{parameters(each)}"
        elif not (issubclass(value, clickpen.Machine) and value is not clickpen.Machine):
            for member, each in inspect.getmembers(value):
                if not member.startswith("_") and is_ours(getattr(each, "fget", each)):
                    yield f"{name}.{member}" + (parameters(each) if inspect.isroutine(each) else "")
    else:
        yield name


def listing():
    lines = (
        line for module, name, value in exported() for line in describe(f"{module}.{name}", value)
    )
    listed = {unordered(line): line for line in LIST.read_text("utf-8").splitlines()}
    return "\n".join(listed.get(unordered(line), line) for line in lines)


def unordered(line):
    """No caller depends on the order of keyword-only parameters, so a listed line keeps its own."""
    start, _, keywords = line.removesuffix(")").partition("*, ")
    return start, frozenset(keywords.split(", "))


def test_api_is_the_one_that_is_listed():
    listed = LIST.read_text("utf-8")
    assert listing().splitlines() == listed.splitlines()


def test_each_thing_is_exported_once():
    homes = {}
    for module, name, value in exported():
        if f"{module}.{name}" in ("clickpen.rules.Block", "clickpen.rules.SendBack"):
            continue  # Checks and rules both return these, and a file of rules has one import.
        assert homes.setdefault(id(value), f"{module}.{name}") == f"{module}.{name}"


def test_each_class_and_function_has_a_docstring():
    for _, name, value in exported():
        if inspect.isclass(value) or inspect.isfunction(value):
            assert value.__doc__ and not value.__doc__.startswith(f"{name}("), name


def test_lazy_package_has_no_names_but_its_own():
    with pytest.raises(ImportError, match="cannot import name 'dataclass'"):
        from clickpen.llm import dataclass  # noqa: F401


if __name__ == "__main__":
    LIST.write_text(listing() + "\n", "utf-8")
