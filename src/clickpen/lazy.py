"""Lazy exports: a package lists its public names, and imports each module on first use."""

import sys
from collections.abc import Callable
from importlib import import_module


def lazy_exports(package: str, *modules: str) -> Callable[[str], object]:
    """Return a `__getattr__` that finds each name of the package's `__all__` in these modules.

    The modules are imported in order until one has the name. A module of the same name goes first.
    """

    def __getattr__(name: str) -> object:
        namespace = vars(sys.modules[package])
        if name in namespace["__all__"]:
            for module in sorted(modules, key=lambda path: not path.endswith(f".{name.lower()}")):
                # The name may be the module's own, which the import adds to the package.
                if name in (names := vars(import_module(module, package)) | namespace):
                    return namespace.setdefault(name, names[name])
        raise AttributeError(f"module {package!r} has no attribute {name!r}")

    return __getattr__
