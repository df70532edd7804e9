"""Finding machines, tools and input in what the user typed."""

import importlib.util
import re
import sys
import traceback
from importlib.machinery import SourceFileLoader
from itertools import chain
from pathlib import Path
from types import ModuleType
from typing import Any

from clickpen.cli.report import WrongUsage, wrong_usage
from clickpen.core.blueprint import blueprint
from clickpen.core.diagram import diagram
from clickpen.core.errors import format_error
from clickpen.core.machine import AnyMachine, Machine
from clickpen.core.typecheck import checker, format_type
from clickpen.flows.flow_tool import FlowTool
from clickpen.llm.tools import Tool, is_tool, toolbox


def load_file(path: Path) -> ModuleType:
    """Import a file much as `python FILE` would run it: it can import its neighbours."""
    if not path.is_file():
        meant = Path(str(path).replace(".", "/") + ".py")  # if it is a module
        advice = f"give its path, {meant}" if meant.is_file() else "check the path"
        raise WrongUsage(f"there is no file {path}: {advice}")
    name = path.stem if path.stem not in sys.modules else f"{path.stem}_from_file"
    loader = SourceFileLoader(name, str(path.resolve()))
    spec = importlib.util.spec_from_file_location(name, loader.path, loader=loader)
    assert spec
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    # Last, so that a neighbour called openai.py cannot stand in for the real one.
    sys.path.append(str(path.resolve().parent))
    try:
        loader.exec_module(module)
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f", line {frame.lineno}" for frame in frames if frame.filename == spec.origin]
        raise WrongUsage(
            f"cannot load {path}{''.join(lines[-1:])}: {format_error(error)}"
        ) from None
    return module


def load_tools(path: Path) -> list[Tool]:
    values = vars(load_file(path)).values()
    marked = dict.fromkeys(filter(is_tool, values))
    kind = getattr(sys.modules.get("clickpen.mcp"), "MCPTools", ())  # slow to import for nothing
    servers = dict.fromkeys(value for value in values if isinstance(value, kind))
    if not (marked or servers):
        raise WrongUsage(f"{path} has no tools: mark functions with @tool, from clickpen")
    try:
        return list(toolbox(chain(marked, *servers)).values())
    except (ConnectionError, TypeError, ValueError) as error:
        raise WrongUsage(f"in {path}: {error}") from None


def load_named(target: str, files: dict[Path, ModuleType] | None = None) -> tuple[str, AnyMachine]:
    """The stored name and the machine of `FILE.py:NAME` or `FILE.py:NAME=STORED`.

    Args:
        files: Those that are loaded, so that a file with several machines is run once.
    """
    named = re.fullmatch(r"(.+:\w+)=([^/\\]+)", target)
    machine = _load_machine(named[1] if named else target, {} if files is None else files)
    return named[2] if named else type(machine).__name__, machine


def load_several(targets: list[str], files: dict[Path, ModuleType]) -> dict[str, AnyMachine]:
    machines: dict[str, AnyMachine] = {}
    for target in targets:
        name, machine = load_named(target, files)
        if name in machines:
            raise WrongUsage(
                f"two machines would be stored as {name}: give each the name that its runs were "
                "started under, as FILE.py:NAME=STORED"
            )
        if any(machine is other for other in machines.values()):
            raise WrongUsage(f"{target} is given twice: a machine has one stored name")
        machines[name] = machine
    return machines


def load_function(target: str, files: dict[Path, ModuleType]) -> Any:
    file, _, name = target.rpartition(":")
    if not (file and name.isidentifier()):
        raise WrongUsage(f"write {target}:FUNCTION")
    if not callable(found := vars(_loaded(file, files)).get(name)):
        raise WrongUsage(f"{file} has no function called {name}")
    return found


def _loaded(file: str, files: dict[Path, ModuleType]) -> ModuleType:
    if (path := Path(file).resolve()) not in files:
        files[path] = load_file(Path(file))
    return files[path]


def drawn(target: str) -> str:
    with wrong_usage(ValueError):
        return diagram(load_named(target)[1]).removesuffix("\n")


def load_checked(target: str) -> Any:
    """A machine, or a scenario that has one."""
    from clickpen.testing import Scenario

    return _load_machine(target, {}, Scenario)


def load_served(target: str, files: dict[Path, ModuleType]) -> Any:
    """A machine, or a tool that has one."""
    return _load_machine(target, files, FlowTool)


def _load_machine(target: str, files: dict[Path, ModuleType], also: Any = ()) -> AnyMachine:
    """An instance, or one of a class that needs no arguments; or else an instance of `also`."""
    file, _, name = target.rpartition(":")
    if not (file and name.isidentifier()):
        file, name = target, ""
    names = vars(module := _loaded(file, files))
    if isinstance(found := names.get(name), also):
        return found  # type: ignore[no-any-return]
    if not _is_machine(found):
        own = [
            name
            for name, value in names.items()
            if isinstance(value, (Machine, also))
            or (_is_machine(value) and _is_from(value, module))
        ]
        what = f"{file} has no machine called {name}" if name else f"write {file}:NAME"
        raise WrongUsage(f"{what}; its machines are: {', '.join(own) or 'none'}")
    try:
        machine: Any = found() if isinstance(found, type) else found
    except Exception as error:
        raise WrongUsage(
            f"cannot make a {name} without arguments ({format_error(error)}): "
            f"write `machine = {name}(...)` in the file, and use {file}:machine"
        ) from None
    with wrong_usage(TypeError):
        blueprint(machine)
    return machine  # type: ignore[no-any-return]


def _is_machine(value: object) -> bool:
    return issubclass(value if isinstance(value, type) else type(value), Machine)


def _is_from(cls: type, module: ModuleType) -> bool:
    return cls.__module__ == module.__name__


def read_value(text: str | None, hint: Any, what: str) -> Any:
    """A value of this type: the text itself if the type takes text, else the text read as JSON."""
    if checker(hint)(text):
        return text
    if text is None:
        raise WrongUsage(
            f"{what} is missing: give a value of type {format_type(hint)}, as text or JSON"
        )
    return read_json(text, hint, what)


def read_json(text: str, hint: Any, what: str) -> Any:
    from pydantic import PydanticUserError, TypeAdapter, ValidationError

    try:
        adapter = TypeAdapter(hint)
        try:
            return adapter.validate_json(text, extra="forbid")
        except ValidationError as error:
            if error.errors()[0]["type"] != "json_invalid" or text.lstrip().startswith(("{", "[")):
                raise
            return adapter.validate_python(text)  # an enum, date or path needs no quotes
    except ValidationError as error:
        problem = error.errors()[0]
        where = ".".join(map(str, problem["loc"]))
        why = f"{where}: {problem['msg']}" if where else problem["msg"]
        raise WrongUsage(f"{what} is no {format_type(hint)}: {why}") from None
    except PydanticUserError:
        raise WrongUsage(
            f"{format_type(hint)} cannot be typed as text: use run() in Python"
        ) from None
