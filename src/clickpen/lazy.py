"""Lets a package list public names without importing them, so that its modules load one by one."""

import sys
from collections.abc import Callable
from importlib import import_module


def found_in(package: str, *modules: str) -> Callable[[str], object]:
    """A package's `__getattr__`, which takes each name in its `__all__` from one of these.

    They are imported in order until one has the name, but one that is called like it goes first.
    """

    def __getattr__(name: str) -> object:
        own = vars(sys.modules[package])
        likeliest = sorted(modules, key=lambda module: not module.endswith(f".{name.lower()}"))
        for module in likeliest if name in own["__all__"] else ():
            # The name may be that of the module itself, which importing it adds to the package.
            if name in (names := vars(import_module(module, package)) | own):
                return own.setdefault(name, names[name])
        raise AttributeError(f"module {package!r} has no attribute {name!r}")

    return __getattr__
