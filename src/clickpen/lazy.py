"""Lets a package list public names without importing them, so that its modules load one by one."""

import sys
from collections.abc import Callable
from importlib import import_module


def found_in(package: str, *modules: str) -> Callable[[str], object]:
    """A package's `__getattr__`, which takes each name in its `__all__` from one of these."""

    def __getattr__(name: str) -> object:
        own = vars(sys.modules[package])
        for module in modules if name in own["__all__"] else ():
            if name in (names := vars(import_module(module, package))):
                return own.setdefault(name, names[name])
        raise AttributeError(f"module {package!r} has no attribute {name!r}")

    return __getattr__
