"""The fields with defaults of a user's classes: this code's, and those that only other code has."""

import dataclasses
import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeAlias

from clickpen.core.errors import Unstorable
from clickpen.core.storable import CONTAINERS
from clickpen.core.typecheck import is_model
from clickpen.store.tags import is_library_class

# By tag and field, a list of the default's JSON. The list is empty if the default varies.
Defaults: TypeAlias = dict[str, dict[str, list[Any]]]


class OptionalFields:
    def __init__(self, classes: dict[str, type]) -> None:
        self._classes = dict(classes)  # by tag
        self.foreign: Defaults = {}  # the fields that other code has, and this lacks

    def own(self, dumps: Callable[[Any], str]) -> Defaults:
        found: Defaults = {}
        for tag, cls in sorted(self._classes.items()):
            for name, default in () if is_library_class(cls) else _field_defaults(cls).items():
                if default is not dataclasses.MISSING:
                    found.setdefault(tag, {})[name] = []
                    with suppress(Unstorable):
                        found[tag][name] = json.loads(dumps(default))
        return found

    def learn(self, stored: Defaults) -> Defaults:
        """Note which of other code's optional fields this code lacks, and return those."""
        found = {}
        for tag in sorted(stored.keys() & self._classes.keys()):
            known = self.field_names(tag)
            if added := {name: item for name, item in stored[tag].items() if name not in known}:
                found[tag] = added
                self.foreign[tag] = self.foreign.get(tag, {}) | added
        return found

    def field_names(self, tag: str) -> set[str]:
        return set(_field_defaults(self._classes[tag])) if tag in self._classes else set()

    def foreign_in(self, tag: str, stored: dict[str, Any]) -> dict[str, list[Any]]:
        """Return the defaults of an object's stored fields that only other code has.

        There are none if it also lacks a field of ours, since that may be a renamed field.
        """
        if tag not in self.foreign or self.field_names(tag) - stored.keys():
            return {}
        return {name: default for name, default in self.foreign[tag].items() if name in stored}


def _field_defaults(cls: Any) -> dict[str, Any]:
    """Return each field's default in a list, which is empty if the default varies, or MISSING."""

    def entry(default: Any, factory: Any) -> Any:
        if factory in CONTAINERS:
            return [factory()]
        if factory is not None:
            return []
        return default if default is missing else [default]

    missing = dataclasses.MISSING
    if is_model(cls):
        fields = cls.model_fields.items()
        return {
            name: missing if f.is_required() else entry(f.default, f.default_factory)
            for name, f in fields
        }
    if dataclasses.is_dataclass(cls):
        return {
            f.name: entry(f.default, None if f.default_factory is missing else f.default_factory)
            for f in dataclasses.fields(cls)
        }
    names = getattr(cls, "_fields", ()) if issubclass(cls, tuple) else ()
    return {name: entry(cls._field_defaults.get(name, missing), None) for name in names}
