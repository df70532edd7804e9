"""Reads the user's functions without running them: what they name, and whether they are pure.

A function is taken as pure only if all that it can name is plain data, a listed part of the
standard library, or more such code. Anything else, such as a client or a logger, makes it impure.
"""

from __future__ import annotations

import builtins
import dis
import inspect
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from datetime import date, time, timedelta, tzinfo
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any
from uuid import UUID

from clickpen.injection import Source, find_injection, hints_of

MAX_VALUES = 20_000  # A function that leads to more is taken as impure.

_DATA = (
    *(type(None), bool, int, float, complex, str, bytes, range, Decimal, Fraction, UUID),
    *(date, time, timedelta, tzinfo, re.Pattern, Enum),
)
_PURE_MODULES = {
    *("re", "json", "math", "decimal", "fractions", "datetime", "string", "operator", "_operator"),
    *("itertools", "functools", "collections", "enum", "statistics", "textwrap", "unicodedata"),
    *("dataclasses", "typing", "ipaddress", "fnmatch", "shlex", "urllib.parse", "abc", "calendar"),
    *("collections.abc", "pydantic.main", "pydantic_core._pydantic_core"),
}
_PURE_LIBRARY = {  # modules of ours whose classes are values
    *("clickpen.flows.verdicts", "clickpen.flows.past", "clickpen.flows.request"),
    *("clickpen.llm.messages", "clickpen.llm.chain"),
}
_IMPURE_BUILTINS = {
    *("open", "print", "input", "exec", "eval", "compile", "__import__", "breakpoint", "exit"),
    *("quit", "help", "globals", "vars", "setattr", "delattr"),
}
_CLOCKS = {"now", "today", "utcnow"}
_MUTATORS = {
    *("append", "extend", "insert", "pop", "popitem", "remove", "clear", "update", "add"),
    *("discard", "setdefault", "sort", "reverse", "STORE_SUBSCR", "DELETE_SUBSCR"),
}
_WRITES = {"STORE_GLOBAL", "DELETE_GLOBAL", "STORE_ATTR", "DELETE_ATTR"}


def is_pure(function: object) -> bool:
    """Return True if calling this can neither reach outside the process nor change anything."""
    names, mutable = set[str](), False
    for count, value in enumerate(_reachable([function], with_hints=True)):
        if count > MAX_VALUES or not _is_harmless(value):
            return False
        mutable = mutable or isinstance(value, list | dict | set)
        if isinstance(value, FunctionType) and _is_followed(value):
            for op in _instructions(value.__code__):
                writes_outside = (
                    op.opname == "STORE_DEREF" and op.argval in value.__code__.co_freevars
                )
                imports = op.opname == "IMPORT_NAME" and op.argval not in _PURE_MODULES
                building = value.__name__ in ("__init__", "__post_init__")
                if writes_outside or imports or (op.opname in _WRITES and not building):
                    return False
                if op.opname in ("LOAD_ATTR", "LOAD_METHOD"):
                    names.add(op.argval)
                names.add(op.opname)
    return not (names & _CLOCKS or (mutable and names & _MUTATORS))


def named_by(functions: Iterable[object]) -> list[Any]:
    """Return the constants, classes and other values that these functions name, in order."""
    found = []
    for count, value in enumerate(_reachable(functions, with_hints=False)):
        if count > MAX_VALUES:
            break
        found.append(value)
    return found


def mentions(functions: Iterable[object], attribute: str) -> bool:
    """Return True if these functions, or any that they name, read an attribute of this name."""
    found = (f for f in named_by(functions) if isinstance(f, FunctionType) and _is_followed(f))
    return any(op.argval == attribute for f in found for op in _instructions(f.__code__))


def is_users(value: object) -> bool:
    """Return True if a class or function is not this library's own."""
    return not str(getattr(value, "__module__", "")).startswith("clickpen.")


def name_in_words(function: Any) -> str:
    name = getattr(function, "__name__", type(function).__name__)
    return f"at line {function.__code__.co_firstlineno}" if name == "<lambda>" else str(name)


def _reachable(roots: Iterable[object], *, with_hints: bool) -> Iterator[Any]:
    pending, seen = list(roots)[::-1], dict[int, object]()
    while pending:
        if id(value := pending.pop()) not in seen:
            seen[id(value)] = value
            yield value
            pending += reversed(list(_parts(value, with_hints)))


def _parts(value: Any, with_hints: bool) -> Iterable[Any]:
    if isinstance(value, (*_DATA, ModuleType)):
        return ()
    if isinstance(value, Mapping):
        return (*value, *value.values())
    if isinstance(value, set | frozenset):
        return sorted(value, key=repr)
    if isinstance(value, list | tuple):
        return value
    if isinstance(value, partial):
        return value.func, *value.args, *value.keywords.values()
    if isinstance(value, MethodType):
        return value.__func__, value.__self__
    if isinstance(value, FunctionType):
        return _named_in(value, with_hints) if _is_followed(value) else ()
    if isinstance(value, type):
        return _methods(value) if _is_followed(value) else ()
    if not _is_followed(type(value)):
        return ()
    slots = (name for cls in type(value).__mro__ for name in vars(cls).get("__slots__", ()))
    held = [getattr(value, name, None) for name in slots if not name.startswith("__")]
    return type(value), *held, *getattr(value, "__dict__", {}).values()


def _is_followed(value: Any) -> bool:
    """Return True for code of the user's, and for the classifiers that only hold settings."""
    name = getattr(value, "__module__", None) or ""
    if name.startswith("clickpen."):
        return name == "clickpen.flows.classifiers"
    file = getattr(sys.modules.get(name), "__file__", None) or ""
    standard = name.partition(".")[0] in sys.stdlib_module_names
    return not (standard or "site-packages" in file or "dist-packages" in file)


def _is_harmless(value: Any) -> bool:
    """Judge one value alone. Its parts are judged in their turn."""
    if isinstance(value, _DATA) or type(value) in (list, tuple, set, frozenset, dict, partial):
        return True
    if isinstance(value, ModuleType):
        return value.__name__ in _PURE_MODULES
    if isinstance(value, MethodType):
        return True
    owner = getattr(value, "__self__", None) if inspect.isbuiltin(value) else None
    if owner is not None and not isinstance(owner, ModuleType):  # such as `pattern.search`
        return isinstance(owner, _DATA)
    code = value if isinstance(value, type) or inspect.isroutine(value) else type(value)
    module = getattr(code, "__module__", None)
    if module == "builtins":
        return code is value and code.__name__ not in _IMPURE_BUILTINS
    if (module, code.__name__) == ("clickpen.flows.reflect", "Critique"):
        return True
    return module in _PURE_MODULES or module in _PURE_LIBRARY or _is_followed(code)


def _methods(cls: type) -> Iterator[Any]:
    yield from cls.__bases__
    for name, member in vars(cls).items():
        wrapped = (
            getattr(member, inner, None) for inner in ("fget", "__func__", "function", "func")
        )
        member = next(filter(None, wrapped), member)
        if isinstance(member, FunctionType):
            if not name.startswith("__") or name in ("__call__", "__post_init__"):
                yield member
            elif member.__code__.co_filename.endswith(".py") and not hasattr(member, "__wrapped__"):
                yield member  # A dataclass's generated methods have no file.
        elif not name.startswith(("_", "model_")) and not inspect.isdatadescriptor(member):
            yield member


def _named_in(function: FunctionType, with_hints: bool) -> Iterator[Any]:
    module: ModuleType | None = None
    for op in _instructions(function.__code__):
        value: Any = None
        if op.opname == "LOAD_CONST" and not isinstance(op.argval, CodeType):
            value = op.argval
        elif op.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            value = function.__globals__.get(op.argval, getattr(builtins, op.argval, None))
        elif op.opname in ("LOAD_ATTR", "LOAD_METHOD") and module:  # such as `settings.LIMIT`
            value = vars(module).get(op.argval)
        module = value if isinstance(value, ModuleType) else None
        yield value
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # The cell is still empty.
            yield cell.cell_contents
    yield from (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
    if with_hints:
        yield from _parameter_classes(function)


def _parameter_classes(function: FunctionType) -> Iterator[Any]:
    """Yield its parameters' classes, whose methods it may call. A client is never harmless."""
    try:
        hints = hints_of(function)
    except TypeError:
        return
    for name, hint in hints.items():
        injected = find_injection(hint)
        cls = injected.type if injected else hint
        if injected and injected.source is Source.LIVE:
            yield sys
        elif name != "return" and isinstance(cls, type) and (injected or _is_followed(cls)):
            yield cls


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)
