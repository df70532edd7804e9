"""Lists of the command's flags and the server's routes, and the rule for a compatible signature."""

import ast
import contextlib
import io
import runpy
from unittest import mock

import typer

from clickpen.serve import create_app


def command_line():
    """Return a line for each command, flag and positional argument of `python -m clickpen`."""
    with (
        mock.patch.object(typer.Typer, "__call__", autospec=True) as call,
        mock.patch("logging.lastResort", None),  # the entry point reconfigures these two
        contextlib.redirect_stdout(io.StringIO()),
    ):
        runpy.run_module("clickpen", run_name="__main__")
    return sorted(_command_lines("clickpen", typer.main.get_command(call.call_args.args[0])))


def _command_lines(name, command):
    yield name
    arguments = [param for param in command.params if param.param_type_name == "argument"]
    for number, argument in enumerate(arguments, 1):
        yield f"{name} argument {number}" + ("" if argument.required else " (optional)")
    for option in command.params:
        if option not in arguments:
            for flag in (*option.opts, *option.secondary_opts):
                yield f"{name} {flag}" + ("" if option.is_flag else " VALUE")
    for subname, subcommand in getattr(command, "commands", {}).items():
        yield from _command_lines(f"{name} {subname}", subcommand)


def http(machines):
    """Return a line for each route, and each operation, parameter, schema and field in OpenAPI."""
    app = create_app(machines)
    document, lines = app.openapi(), set(_routes(app.routes))
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            route = f"{method.upper()} {path}"
            lines |= {route, f"{route} is {operation['operationId']}"}
            lines |= {f"{route} {p['in']} {p['name']}" for p in operation.get("parameters", ())}
    for name, schema in document["components"]["schemas"].items():
        lines |= {f"schema {name}", *(f"schema {name}.{p}" for p in schema.get("properties", ()))}
    return sorted(lines)


def _routes(routes):
    """OpenAPI leaves out some routes, such as the inspector's."""
    for route in routes:
        if router := getattr(route, "original_router", None):
            yield from _routes(router.routes)
        for method in getattr(route, "methods", None) or ():
            yield f"{method} {route.path_format}"


def accepts_same_calls(old, new):
    """Return True if every call that fits one line of api.txt also fits another."""
    old, new = _parameters(old), _parameters(new)
    before, after = [*old.posonlyargs, *old.args], [*new.posonlyargs, *new.args]
    if len(after) < len(before) or (old.vararg and len(after) != len(before)):
        return False
    if (old.vararg and not new.vararg) or (old.kwarg and not new.kwarg):
        return False
    return (
        [p.arg for p in before] == [p.arg for p in after[: len(before)]]
        and _keywords(old) <= _keywords(new)
        and _required(new) <= _required(old)
    )


def _parameters(line):
    text = line.partition("(")[2] or ")"
    return ast.parse(f"def f({text.replace('=', '=0')}: ...").body[0].args


def _keywords(parameters):
    return {p.arg for p in (*parameters.args, *parameters.kwonlyargs)}


def _required(parameters):
    positional = [*parameters.posonlyargs, *parameters.args]
    keywords = zip(parameters.kwonlyargs, parameters.kw_defaults, strict=True)
    required = positional[: len(positional) - len(parameters.defaults)]
    return {p.arg for p in required} | {p.arg for p, default in keywords if default is None}
