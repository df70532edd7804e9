"""Lazy exports: a package lists its public names, and imports each module on first use."""

import sys
from collections.abc import Callable
from importlib import import_module


def lazy_exports(package: str, exports: dict[str, str]) -> Callable[[str], object]:
    """Return a package's `__getattr__`. `exports` maps a module to its names, split by spaces."""
    homes = {name: module for module, names in exports.items() for name in names.split()}

    def __getattr__(name: str) -> object:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        module, namespace = import_module(homes[name], package), vars(sys.modules[package])
        if name not in namespace:  # If the export is the module itself, the import has added it.
            namespace[name] = getattr(module, name)
        return namespace[name]

    return __getattr__
