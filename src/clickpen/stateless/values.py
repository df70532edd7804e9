"""Copying, merging and validating an agent's values.

Every value that enters or leaves an agent is copied, so callers share nothing mutable with it.
A value inside an agent is never mutated, so agents can share values with each other.
"""

import contextlib
import copy
import dataclasses
from collections.abc import Mapping
from functools import partial
from typing import Annotated, Any, TypeVar, cast

from pydantic import AfterValidator, BaseModel, Field, RootModel, ValidationError, create_model

from clickpen.core.errors import format_error
from clickpen.core.storable import JSON_TYPES
from clickpen.functions import format_validation_errors
from clickpen.stateless.errors import AgentError

T = TypeVar("T")
M = TypeVar("M", bound=BaseModel)

MAX_DEPTH = 100


def deep_copy(value: T, label: str = "a value") -> T:
    """Return a deep copy. Here and below, `label` names the value in error messages."""
    try:
        return copy.deepcopy(value)
    except Exception as error:
        raise AgentError(
            "validation",
            f"{label} cannot be copied ({format_error(error)}). An agent holds only data: "
            "bind a live object to the action with functools.partial",
        ) from None


def plain_copy(value: Any, label: str, *, keep_models: bool = False, depth: int = 0) -> Any:
    """Return a deep copy in which mappings, and by default pydantic models, become dicts."""
    if type(value) in JSON_TYPES:
        return value
    if depth > MAX_DEPTH:
        raise AgentError("validation", f"{label} contains itself, or is over {MAX_DEPTH} deep")
    recurse = partial(plain_copy, label=label, keep_models=keep_models, depth=depth + 1)
    if isinstance(value, BaseModel) and not keep_models:
        if isinstance(value, RootModel):
            return recurse(value.root)
        value = _fields_of(value)
    if isinstance(value, Mapping):
        return {key: recurse(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)([recurse(item) for item in value])
    return deep_copy(value, label)


def copy_fields(value: Any, label: str) -> dict[str, Any] | None:
    """Copy the fields of a mapping, model or dataclass. Return None for any other value."""
    if isinstance(value, BaseModel) or dataclasses.is_dataclass(type(value)):
        value = value.root if isinstance(value, RootModel) else _fields_of(value)
    return plain_copy(value, label, keep_models=True) if isinstance(value, Mapping) else None


def require_fields(value: object, label: str) -> dict[str, Any]:
    """Copy the fields of a caller's argument, or raise if it has none. None counts as empty."""
    fields = {} if value is None else copy_fields(value, label)
    if fields is None:
        raise AgentError("validation", f"{label} must be a mapping, not {type(value).__name__}")
    return fields


def _fields_of(value: Any) -> dict[str, Any]:
    if dataclasses.is_dataclass(type(value)):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    # `model_dump` would run serializers, which may drop a field or change its type.
    fields = {name: getattr(value, name) for name in type(value).model_fields}
    return {**fields, **(value.model_extra or {})}


class StateSchema:
    """Validates a state against a pydantic model, though required fields may still be missing."""

    def __init__(self, model: type[BaseModel]) -> None:
        self.model = model
        # pydantic returns no values when a field is missing, but it passes the valid ones to the
        # validators of later fields. This subclass adds a last field that captures them.
        capture = AfterValidator(lambda _, info: info.context.update(info.data))
        last: Any = Annotated[None, capture], Field(None, validate_default=True)
        self._capturing_model = create_model(model.__name__, __base__=model, clickpen_tap=last)

    def defaults(self) -> dict[str, Any]:
        """Return the model's defaults. An initial state merges into them as later changes do."""
        values = {
            name: field.get_default(call_default_factory=True)
            for name, field in self.model.model_fields.items()
            if not (field.is_required() or field.default_factory_takes_validated_data)
        }
        return dict(plain_copy(values, "a default"))

    def merge(self, old: dict[str, Any], changes: dict[str, Any], strict: bool) -> dict[str, Any]:
        """Return the state after these changes, with values converted and defaults filled in."""
        state = _deep_merge(old, changes)
        try:
            complete = plain_copy(_validate(self.model, state, strict), "the state")
            return cast(dict[str, Any], _keep_unknown_keys(complete, state))
        except ValidationError as error:
            if invalid := [detail for detail in error.errors() if not _can_be_set_later(detail)]:
                raise AgentError("validation", format_validation_errors(invalid, "state")) from None
        valid: dict[str, Any] = {}
        with contextlib.suppress(ValidationError):
            _validate(self._capturing_model, state, strict, context=valid)
        return state | dict(_keep_unknown_keys(plain_copy(valid, "the state"), state))


def to_model(model: type[M], state: dict[str, Any], strict: bool) -> M:
    try:
        return _validate(model, state, strict)
    except ValidationError as error:
        raise AgentError("validation", format_validation_errors(error, "state")) from None


def _deep_merge(old: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """Merge dicts key by key, at any depth. Any other value, even a model, replaces the old one."""
    merged = dict(old)
    for key, value in changes.items():
        current = old.get(key)
        if isinstance(value, dict) and dataclasses.is_dataclass(type(current)):
            current = copy_fields(current, "the state")
        if isinstance(value, dict) and isinstance(current, dict):
            merged[key] = _deep_merge(current, value)
        else:
            merged[key] = plain_copy(value, "the state")
    return merged


def _keep_unknown_keys(valid: Any, raw: Any) -> Any:
    """Turn each dataclass that was given unknown keys into a dict, which has room for them."""
    if dataclasses.is_dataclass(type(valid)) and isinstance(raw, dict):
        fields = _fields_of(valid)
        kept = _keep_unknown_keys(fields, raw)
        extra = getattr(valid, "__dict__", {}).keys() - fields.keys()  # pydantic puts them here.
        unknown = {key: item for key, item in raw.items() if key in extra}
        if kept == fields and not unknown:
            return valid
        return dict(plain_copy(kept, "the state")) | unknown
    if isinstance(valid, dict) and isinstance(raw, dict):
        return {key: _keep_unknown_keys(item, raw.get(key)) for key, item in valid.items()}
    if type(valid) in (list, tuple) and type(raw) in (list, tuple) and len(valid) == len(raw):
        return type(valid)(map(_keep_unknown_keys, valid, raw))
    return valid


def _validate(model: type[M], state: dict[str, Any], strict: bool, context: object = None) -> M:
    extra: Any = "forbid" if strict or model.model_config.get("extra") == "forbid" else "allow"
    state = plain_copy(state, "the state")  # A validator may mutate its input.
    try:
        return model.model_validate(
            state, extra=extra, by_alias=False, by_name=True, context=context
        )
    except ValidationError:
        raise
    except Exception as error:
        reason = f"a validator of {model.__name__} raised {format_error(error)}"
        raise AgentError("validation", reason) from error


def _can_be_set_later(error: Any) -> bool:
    """Return True if the error is a missing field outside any list: a merge never enters a list."""
    missing = error["type"] in ("missing", "default_factory_not_called")
    return missing and all(isinstance(part, str) for part in error["loc"])
