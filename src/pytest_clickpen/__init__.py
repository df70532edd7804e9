"""clickpen's pytest plugin. docs/testing.md describes it.

pytest loads the plugin in every project that has clickpen installed. It is therefore a separate
package, which imports clickpen only for a test or option that needs it and leaves the rest alone.
"""

from __future__ import annotations

import hashlib
import inspect
import re
from collections.abc import Generator, Iterator
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from clickpen import Runtime
    from clickpen.testing import ScriptedModel

_MARKERS = {
    "virtual_time": ": run this async test on a clock that jumps to the next timer",
    "recorded": "(path=None, models=()): models answer from a file. See --clickpen-record",
    "real_model": ": let this test reach a real model",
}
_RUNTIME = pytest.StashKey["Runtime"]()
_SCRIPTED_MODEL = pytest.StashKey["ScriptedModel"]()
_ASYNC_TEST = pytest.StashKey[Any]()  # the test function, before another plugin wraps it


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("clickpen")
    group.addoption(
        "--clickpen-record",
        action="store_true",
        help="let tests that are marked `recorded` ask real models, and write their files anew",
    )
    group.addoption(
        "--clickpen-cov",
        action="append",
        default=[],
        metavar="MODULE",
        help="report the states and edges that were reached, of the machines in this module or "
        "package. May be repeated",
    )
    group.addoption(
        "--clickpen-cov-fail-under",
        type=float,
        metavar="PERCENT",
        help="fail if less than this share of those states and edges was reached",
    )
    parser.addini(
        "clickpen_guard",
        "fail any test that reaches a real model, unless it is marked `real_model`",
        type="bool",
        default=False,
    )


def pytest_configure(config: pytest.Config) -> None:
    for name, text in _MARKERS.items():
        config.addinivalue_line("markers", name + text)
    if config.option.clickpen_cov or config.option.clickpen_cov_fail_under is not None:
        from pytest_clickpen.coverage import CoverageReport

        config.pluginmanager.register(CoverageReport(config), "clickpen-cov")


@pytest.fixture
def clickpen_provide() -> Any:
    """The `provide` of `virtual_runtime`. Override this fixture to give it clients."""
    return None


@pytest.fixture
def virtual_runtime(request: pytest.FixtureRequest, clickpen_provide: Any) -> Runtime:
    """A `Runtime` that is open while this async test runs, on virtual time."""
    from clickpen import Runtime

    if not inspect.iscoroutinefunction(request.function):
        pytest.fail("virtual_runtime is for a test that is an `async def`", pytrace=False)
    runtime = request.node.stash[_RUNTIME] = Runtime(provide=clickpen_provide)
    return runtime


@pytest.fixture
def scripted_model(request: pytest.FixtureRequest) -> Iterator[ScriptedModel]:
    """A `ScriptedModel` that answers for every named model. Add its replies with `say`."""
    from clickpen.testing import ScriptedModel

    model = request.node.stash[_SCRIPTED_MODEL] = ScriptedModel()
    with model.standing_in():
        yield model


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup(item: pytest.Item) -> Generator[None]:
    __tracebackhide__ = True
    return (yield from _run_phase(item, nullcontext()))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(item: pytest.Item) -> Generator[None]:
    __tracebackhide__ = True
    return (yield from _run_phase(item, nullcontext()))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None]:
    __tracebackhide__ = True
    virtual = _RUNTIME in item.stash or item.get_closest_marker("virtual_time")
    if virtual and isinstance(item, pytest.Function) and inspect.iscoroutinefunction(item.obj):
        item.stash[_ASYNC_TEST] = item.obj
    return (yield from _run_phase(item, _recording(item), item.stash.get(_SCRIPTED_MODEL, None)))


@pytest.hookimpl(wrapper=True)
def pytest_pyfunc_call(pyfuncitem: pytest.Function) -> Generator[None, object, object]:
    """Wrap the test in a sync function, so that no async plugin runs it on another loop."""
    if (test := pyfuncitem.stash.get(_ASYNC_TEST, None)) is None:
        return (yield)
    from clickpen.testing import run_virtual

    async def main(arguments: dict[str, Any]) -> Any:
        async with pyfuncitem.stash.get(_RUNTIME, None) or nullcontext():
            return await test(**arguments)

    original, pyfuncitem.obj = pyfuncitem.obj, lambda **arguments: run_virtual(main(arguments))
    try:
        return (yield)
    finally:
        pyfuncitem.obj = original


def _run_phase(
    item: pytest.Item, recording: AbstractContextManager[None], script: ScriptedModel | None = None
) -> Generator[None]:
    """Run one phase of a test. Fail it afterwards for any error that an agent swallowed."""
    __tracebackhide__ = True
    marked = {name for name in _MARKERS if item.get_closest_marker(name)}
    opted_in = marked or _RUNTIME in item.stash or _SCRIPTED_MODEL in item.stash
    if not (opted_in or item.config.getini("clickpen_guard")):
        return (yield)
    from clickpen.testing import interception

    guard: AbstractContextManager[None] = interception.RealModelBlocker()
    if "real_model" in marked:  # The request is still intercepted, so that virtual time waits.
        guard = interception.intercepted(interception.InterceptedRequest.send, last_resort=True)
    try:
        with guard, recording:
            yield
            if script and script._overrun:
                raise interception.InterceptionError(script._overrun)
    except interception.InterceptionError as error:
        raise pytest.fail.Exception(str(error), pytrace=False) from None


def _recording(item: pytest.Item) -> AbstractContextManager[None]:
    if (marker := item.get_closest_marker("recorded")) is None:
        return nullcontext()
    if _SCRIPTED_MODEL in item.stash:
        pytest.fail("a test is either `recorded` or uses scripted_model, not both", pytrace=False)
    from clickpen.testing import recorded

    def from_marker(path: str | None = None, *, models: Any = ()) -> AbstractContextManager[None]:
        file = item.path.parent / (path or _recording_path(item))
        return recorded(file, record=item.config.option.clickpen_record, models=models)

    return from_marker(*marker.args, **marker.kwargs)


def _recording_path(item: pytest.Item) -> Path:
    """Return a path that is unique even if the file system ignores case or limits characters."""
    classes = [node.name for node in item.listchain() if isinstance(node, pytest.Class)]
    name = ".".join([*classes, item.name])
    safe = re.sub(r"[^\w.-]+", "-", name, flags=re.ASCII).strip("-")[:100]
    if safe != name:
        safe += "-" + hashlib.sha256(name.encode(errors="replace")).hexdigest()[:8]
    return Path("recordings", item.path.stem, f"{safe}.json")
