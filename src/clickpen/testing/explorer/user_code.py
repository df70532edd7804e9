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
from collections import deque
from collections.abc import Container, Iterable, Iterator
from contextlib import suppress
from datetime import date, time, timedelta, tzinfo
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from functools import partial
from itertools import islice
from pathlib import PurePath
from types import CodeType, FunctionType, MappingProxyType, MethodType, ModuleType, SimpleNamespace
from typing import Any
from uuid import UUID

from clickpen.core.states import State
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
    *("collections.abc", "pydantic.main", "pydantic.networks", "pydantic_core._pydantic_core"),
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
    *("appendleft", "extendleft", "popleft", "rotate", "move_to_end", "subtract", "setitem"),
}
_CONTAINERS = list, tuple, set, frozenset, dict, deque, MappingProxyType, SimpleNamespace, partial
_GENERATED = re.compile(r"__.*|_.*_|_abc_impl|_field.*|model_(config|(computed_)?fields)")
_WRITES = {"STORE_GLOBAL", "DELETE_GLOBAL", "STORE_ATTR", "DELETE_ATTR"}


def is_pure(function: object) -> bool:
    """Return True if calling this can neither reach outside the process nor change anything."""
    names, mutable = set[str](), False
    for count, value in enumerate(_reachable([function], with_hints=True)):
        if count > MAX_VALUES or not _is_harmless(value):
            return False
        mutable = mutable or isinstance(value, list | dict | set | deque)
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


def attributes_in(functions: Iterable[object]) -> set[str]:
    """Return the attributes that these functions read, or that any which they name does."""
    own = _packages(functions := list(functions))
    found = (f for f in named_by(functions) if isinstance(f, FunctionType) and _is_followed(f, own))
    ops = (op for function in found for op in _instructions(function.__code__))
    return {op.argval for op in ops if op.opname in ("LOAD_ATTR", "LOAD_METHOD")}


def are_harmless(arguments: Iterable[object], attributes: set[str]) -> bool:
    """Return True unless code that reads these attributes could do I/O through its arguments.

    A pure function names no such thing itself, but it may be given a `Path`, or a model.
    """
    pending, seen = list(arguments), dict[int, object]()
    while pending and len(seen) <= MAX_VALUES:
        if id(value := pending.pop()) in seen or type(value) in _DATA:
            continue
        seen[id(value)] = value
        if isinstance(value, list | tuple | set | frozenset | dict):
            pending += value.values() if isinstance(value, dict) else value
        for name in attributes:
            member = inspect.getattr_static(value, name, None)
            if inspect.ismemberdescriptor(member):
                member = getattr(value, name, None)
            member = _function_of(member)
            if not isinstance(member, FunctionType):
                pending.append(member)
            elif not (is_pure(member) or (isinstance(value, PurePath) and hasattr(PurePath, name))):
                return False
    return not pending


def named_by(functions: Iterable[object]) -> list[Any]:
    """Return the constants, classes and other values that these functions name, in order.

    It reads the packages that they are in even if those are installed, as an application may be.
    """
    own = _packages(functions := list(functions))
    return list(islice(_reachable(functions, with_hints=False, own=own), MAX_VALUES))


def mentions(functions: Iterable[object], attribute: str) -> bool:
    """Return True if these functions, or any that they name, read an attribute of this name."""
    return attribute in attributes_in(functions)


def is_users(value: object) -> bool:
    """Return True if a class or function is not this library's own."""
    return not str(getattr(value, "__module__", "")).startswith("clickpen.")


def name_in_words(function: Any) -> str:
    name = getattr(function, "__name__", type(function).__name__)
    return f"at line {function.__code__.co_firstlineno}" if name == "<lambda>" else str(name)


def _packages(values: Iterable[object]) -> set[str]:
    return {_package(value) for value in values} - sys.stdlib_module_names


def _package(value: object) -> str:
    return str(getattr(value, "__module__", None) or "builtins").partition(".")[0]


def _reachable(
    roots: Iterable[object], *, with_hints: bool, own: Container[str] = ()
) -> Iterator[Any]:
    pending, seen = list(roots)[::-1], dict[int, object]()
    while pending:
        if id(value := pending.pop()) not in seen:
            seen[id(value)] = value
            yield value
            pending += reversed(list(_parts(value, with_hints, own)))


def _parts(value: Any, with_hints: bool, own: Container[str]) -> Iterable[Any]:
    if isinstance(value, (*_DATA, ModuleType)):
        return ()
    subclass = [type(value)] if _is_followed(type(value), own) else []
    if isinstance(value, dict | MappingProxyType):  # To list any other mapping may be I/O.
        entries = dict.items(value) if isinstance(value, dict) else value.items()
        factory = getattr(value, "default_factory", None) if not subclass else None
        return *(part for entry in entries for part in entry), factory, *subclass
    if isinstance(value, set | frozenset):
        return *sorted(value, key=repr), *subclass
    if isinstance(value, list | tuple | deque):
        return *value, *subclass
    if isinstance(value, SimpleNamespace):
        return vars(value).values()
    if isinstance(value, partial):
        return value.func, *value.args, *value.keywords.values()
    if isinstance(value, MethodType):
        return value.__func__, value.__self__
    if isinstance(value, FunctionType):
        return _named_in(value, with_hints) if _is_followed(value, own) else ()
    if isinstance(value, type):
        return _methods(value) if _is_followed(value, own) else ()
    if not subclass:  # It may be a wrapper, such as that of `functools.cache`.
        return [inspect.getattr_static(value, "__wrapped__", None)]
    slots = (name for cls in type(value).__mro__ for name in vars(cls).get("__slots__", ()))
    held = [getattr(value, name, None) for name in slots if not name.startswith("__")]
    return type(value), *held, *getattr(value, "__dict__", {}).values()


def _is_followed(value: Any, own: Container[str] = ()) -> bool:
    """Return True for code of the user's, and for the classifiers that only hold settings."""
    name = getattr(value, "__module__", None) or ""
    if name.startswith("clickpen."):
        return name == "clickpen.flows.classifiers"
    file = getattr(sys.modules.get(name), "__file__", None) or ""
    standard = _package(value) in sys.stdlib_module_names
    installed = "site-packages" in file or "dist-packages" in file
    return _package(value) in own or not (standard or installed)


def _is_harmless(value: Any) -> bool:
    """Judge one value alone. Its parts are judged in their turn."""
    if isinstance(value, _DATA) or type(value) in _CONTAINERS:
        return True
    if isinstance(value, Iterator):  # To read it is to change it.
        return False
    if inspect.ismethoddescriptor(value) and hasattr(value, "__objclass__"):  # such as `str.lower`
        return value.__objclass__ in _DATA
    if isinstance(value, ModuleType):
        return value.__name__ in _PURE_MODULES
    if isinstance(value, MethodType):
        return True
    owner = getattr(value, "__self__", None) if inspect.isbuiltin(value) else None
    if owner is not None and not isinstance(owner, ModuleType):  # such as `pattern.search`
        return isinstance(owner, _DATA)
    is_code = isinstance(value, type | FunctionType) or inspect.isbuiltin(value)
    code = value if is_code else type(value)
    module = getattr(code, "__module__", None)
    if module == "builtins":
        return code is value and code.__name__ not in _IMPURE_BUILTINS
    if (module, code.__name__) == ("clickpen.flows.reflect", "Critique"):
        return True
    return module in _PURE_MODULES or module in _PURE_LIBRARY or _is_followed(code)


def _methods(cls: type) -> Iterator[Any]:
    yield from cls.__bases__
    for name, member in vars(cls).items():
        if isinstance(member := _function_of(member), FunctionType):
            if not name.startswith("__") or name in ("__call__", "__post_init__"):
                yield member
            elif member.__code__.co_filename.endswith(".py") and not hasattr(member, "__wrapped__"):
                yield member  # A dataclass's generated methods have no file.
        elif not (_GENERATED.fullmatch(name) or inspect.isdatadescriptor(member)):
            yield member


def _function_of(member: Any) -> Any:
    """Return the function of a property, a state or the like, and any other member as it is."""
    names = "fget", "__func__", "function", "func", "__wrapped__"
    if isinstance(member, FunctionType | type) or not hasattr(type(member), "__get__"):
        return member.function if isinstance(member, State) else member
    return next(filter(None, (getattr(member, name, None) for name in names)), member)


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
        yield from vars(function).values()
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
