"""Loads the machines, tools and values that the command line names."""

import contextlib
import importlib.util
import re
import sys
import traceback
from collections.abc import AsyncIterator, Iterable
from functools import reduce
from importlib.machinery import SourceFileLoader
from itertools import chain
from operator import or_
from pathlib import Path
from types import ModuleType
from typing import Any

from clickpen.cli.output import WrongUsage, notice, wrong_usage
from clickpen.core.blueprint import blueprint
from clickpen.core.diagram import diagram
from clickpen.core.errors import Failure, format_error
from clickpen.core.machine import AnyMachine, Machine
from clickpen.core.typecheck import alternatives, checker, format_type
from clickpen.llm.tools import Tool, is_tool, toolbox
from clickpen.runtime.catalog import ClassName
from clickpen.runtime.clients import Clients, Provide, check_provide, needed_clients, open_clients
from clickpen.runtime.schedules import Schedule, checked_schedules

Modules = dict[Path, ModuleType]  # These files are loaded, and must not run a second time.


def load_file(path: Path) -> ModuleType:
    """Import a file much as `python FILE` would run it, so it can import its neighbours."""
    if not path.is_file():
        guess = Path(str(path).replace(".", "/") + ".py")  # The user may have named a module.
        advice = f"give its path, {guess}" if guess.is_file() else "check the path"
        raise WrongUsage(f"there is no file {path}: {advice}")
    name = path.stem if path.stem not in sys.modules else f"{path.stem}_from_file"
    loader = SourceFileLoader(name, str(path.resolve()))
    spec = importlib.util.spec_from_file_location(name, loader.path, loader=loader)
    assert spec
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    # The folder goes last, so that a neighbour called openai.py cannot shadow the real package.
    sys.path.append(str(path.resolve().parent))
    try:
        loader.exec_module(module)
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f", line {frame.lineno}" for frame in frames if frame.filename == spec.origin]
        line = lines[-1] if lines else ""
        raise WrongUsage(f"cannot load {path}{line}: {format_error(error)}") from None
    return module


def load_tools(path: Path, modules: Modules) -> list[Tool]:
    values = vars(_load_once(str(path), modules)).values()
    tools = dict.fromkeys(filter(is_tool, values))
    # The MCP SDK is slow to import, and a file that has an MCPTools has already imported it.
    mcp_tools = getattr(sys.modules.get("clickpen.mcp"), "MCPTools", ())
    servers = dict.fromkeys(value for value in values if isinstance(value, mcp_tools))
    if not (tools or servers):
        raise WrongUsage(f"{path} has no tools: mark functions with @tool, from clickpen")
    try:
        return list(toolbox(chain(tools, *servers)).values())
    except (ConnectionError, TypeError, ValueError) as error:
        raise WrongUsage(f"in {path}: {error}") from None


def load_named(target: str, modules: Modules) -> tuple[str, AnyMachine]:
    """Return the stored name and the machine of `FILE.py:NAME` or `FILE.py:NAME=STORED`."""
    named = re.fullmatch(r"(.+:\w+)=([^/\\]+)", target)
    machine = load_machine(named[1] if named else target, modules)
    return named[2] if named else ClassName(type(machine).__name__), machine


def load_machines(targets: list[str], modules: Modules) -> dict[str, AnyMachine]:
    machines: dict[str, AnyMachine] = {}
    for target in targets:
        name, machine = load_named(target, modules)
        if name in machines:
            raise WrongUsage(
                f"two machines would be stored as {name}: give each the name that its runs were "
                "started under, as FILE.py:NAME=STORED"
            )
        if any(machine is other for other in machines.values()):
            raise WrongUsage(f"{target} is given twice: a machine has one stored name")
        machines[name] = machine
    return machines


def load_function(target: str, modules: Modules) -> Any:
    file, _, name = target.rpartition(":")
    if not (file and name.isidentifier()):
        raise WrongUsage(f"write {target}:FUNCTION")
    if not callable(function := vars(_load_once(file, modules)).get(name)):
        raise WrongUsage(f"{file} has no function called {name}")
    return function


def load_provide(machines: Iterable[AnyMachine], modules: Modules) -> Provide | None:
    """Return the clients that the loaded files give under the name `provide`, joined.

    The name is ignored if no machine needs a client, since it may then mean something else.
    """
    if not (machines := [machine for machine in machines if needed_clients(machine)]):
        return None
    sources: dict[str, Any] = {}
    for path, module in modules.items():
        source = vars(module).get("provide")
        if source is not None and not any(source is other for other in sources.values()):
            try:
                check_provide(source)
            except TypeError as error:
                raise WrongUsage(f"in {path}: {error}") from None
            sources[str(path)] = source

    def check(provided: dict[Any, Any]) -> None:
        advice = "write provide = {{{}: ...}} at the top level of the file that the command loads"
        with wrong_usage(TypeError):
            Clients(provided).check(machines, advice)

    async def provide() -> AsyncIterator[dict[Any, Any]]:
        provided: dict[Any, Any] = {}
        async with contextlib.AsyncExitStack() as stack:
            for path, source in sources.items():
                try:
                    clients = await stack.enter_async_context(open_clients(source))
                except Exception as error:
                    raise Failure(f"provide in {path} failed: {format_error(error)}") from None
                for cls, client in clients.provided.items():
                    if provided.setdefault(cls, client) is not client:
                        twice = f"{path} and another file both provide {format_type(cls)}"
                        raise WrongUsage(f"{twice}: import one `provide` in both")
            check(provided)
            yield provided

    if not sources:
        check({})  # This raises now, before a model is loaded or a port is opened.
    return provide


def load_schedules(machines: dict[str, AnyMachine], modules: Modules) -> list[Schedule]:
    """Return the schedules of these machines that the loaded files list as `schedules`.

    The name is ignored if it holds no `Schedule`, since it may then mean something else.
    """
    found: list[Any] = []
    for module in modules.values():
        value = vars(module).get("schedules")
        listed = value if isinstance(value, list | tuple) else [value]
        if any(isinstance(item, Schedule) for item in listed):
            found += listed
    with wrong_usage(TypeError, ValueError):
        schedules, ours = checked_schedules(found), []
    for schedule in schedules:
        if any(schedule.flow is machine for machine in machines.values()):
            ours.append(schedule)
            notice(f"schedule {schedule.name}: {schedule.cron} in {schedule.zone}")
        else:
            notice(f"schedule {schedule.name}: not run here, as its flow was not given")
    return ours


def _load_once(file: str, modules: Modules) -> ModuleType:
    if (path := Path(file).resolve()) not in modules:
        modules[path] = load_file(Path(file))
    return modules[path]


def load_diagram(target: str) -> str:
    with wrong_usage(ValueError):
        return diagram(load_named(target, {})[1]).removesuffix("\n")


def load_machine(target: str, modules: Modules, also_accept: Any = ()) -> Any:
    """Return the machine, or the instance of `also_accept`. A class is called with no arguments."""
    file, _, name = target.rpartition(":")
    if not (file and name.isidentifier()):
        file, name = target, ""
    module = _load_once(file, modules)
    if isinstance(found := vars(module).get(name), also_accept):
        return found
    if not _is_machine(found):
        choices = [
            name
            for name, value in vars(module).items()
            if isinstance(value, (Machine, also_accept))
            or (_is_machine(value) and value.__module__ == module.__name__)
        ]
        problem = f"{file} has no machine called {name}" if name else f"write {file}:NAME"
        raise WrongUsage(f"{problem}; its machines are: {', '.join(choices) or 'none'}")
    try:
        machine: Any = found() if isinstance(found, type) else found
    except Exception as error:
        raise WrongUsage(
            f"cannot make a {name} without arguments ({format_error(error)}): "
            f"write `machine = {name}(...)` in the file, and use {file}:machine"
        ) from None
    with wrong_usage(TypeError):
        blueprint(machine)
    return machine


def load_rules(target: str, modules: Modules) -> Any:
    """Return the rule, the list of rules or the machine that `FILE.py:NAME` names."""
    from clickpen.flows.rule import Rule

    def has_rules(value: object) -> bool:
        items = value if isinstance(value, list | tuple) else [value]
        return any(isinstance(item, Rule) for item in items)

    file, _, name = target.rpartition(":")
    if not (file and name.isidentifier()):
        file, name = target, ""
    path, imported = Path(file).resolve(), list(sys.modules.values()) if modules else []
    for module in imported:  # The machine's file may have imported this one, for its guardrail.
        if getattr(module, "__dict__", {}).get("__file__") == str(path):
            modules.setdefault(path, module)
    values = vars(_load_once(file, modules))
    if _is_machine(values.get(name)):
        return load_machine(target, modules)
    if not has_rules(values.get(name)):
        problem = f"{file} has no rules called {name}" if name else f"write {file}:NAME"
        choices = ", ".join(name for name, value in values.items() if has_rules(value))
        raise WrongUsage(f"{problem}; its rules are: {choices or 'none'}")
    return values[name]


def _is_machine(value: object) -> bool:
    return issubclass(value if isinstance(value, type) else type(value), Machine)


def read_input(machine: AnyMachine, text: str | None) -> Any:
    return read_value(text, blueprint(machine).root.input_type, "the input")


def read_context(machines: list[AnyMachine], text: str | None) -> Any:
    """Read --context as the first context type that these machines or their flows ask for."""
    members = [member for machine in machines for member in blueprint(machine).machines.values()]
    hints = [hint for member in members for hint in member.machine.context_types()]
    hints = [hint for hint in hints if hint not in (Any, object)]  # A wrapper takes any context.
    return read_value(text, reduce(or_, alternatives(hints[0])), "--context") if hints else text


def read_value(text: str | None, hint: Any, what: str) -> Any:
    """Return the text itself if the type accepts it, and otherwise the text parsed as JSON."""
    if checker(hint)(text):
        return text
    if text is None:
        type_name = format_type(hint)
        raise WrongUsage(f"{what} is missing: give a value of type {type_name}, as text or JSON")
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
            return adapter.validate_python(text)  # An enum, date or path needs no quotes.
    except ValidationError as error:
        problem = error.errors()[0]
        where = ".".join(map(str, problem["loc"]))
        why = f"{where}: {problem['msg']}" if where else problem["msg"]
        raise WrongUsage(f"{what} is no {format_type(hint)}: {why}") from None
    except PydanticUserError:
        message = f"{format_type(hint)} cannot be typed as text: use run() in Python"
        raise WrongUsage(message) from None
