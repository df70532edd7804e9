"""Copying, merging and validating state.

An agent shares nothing mutable with anyone: all that enters or leaves it is copied. Inside, a value
is never changed, so agents share freely with each other.
"""

import contextlib
import copy
import dataclasses
from collections.abc import Mapping
from functools import partial
from typing import Annotated, Any, TypeVar, cast

from pydantic import (
    AfterValidator,
    BaseModel,
    Field,
    RootModel,
    ValidationError,
    ValidationInfo,
    create_model,
)

from clickpen.core.declared import JSON_TYPES
from clickpen.core.errors import explain
from clickpen.functions import problems
from clickpen.stateless.errors import AgentError

T = TypeVar("T")
M = TypeVar("M", bound=BaseModel)

MAX_DEPTH = 100


def copied(value: T, what: str = "a value") -> T:
    """A copy that shares nothing with the value."""
    try:
        return copy.deepcopy(value)
    except Exception as error:
        raise AgentError(
            "validation",
            f"{what} cannot be copied ({explain(error)}). An agent holds only data: "
            "bind a live object to the action with functools.partial",
        ) from None


def plain(value: Any, what: str, *, models: bool = False, depth: int = 0) -> Any:
    """A copy in which every mapping is a dict. So is every model, unless `models` keeps them."""
    if type(value) in JSON_TYPES:
        return value
    if depth > MAX_DEPTH:
        raise AgentError("validation", f"{what} contains itself, or is over {MAX_DEPTH} deep")
    inner = partial(plain, what=what, models=models, depth=depth + 1)
    if isinstance(value, BaseModel) and not models:
        if isinstance(value, RootModel):
            return inner(value.root)
        value = _held(value)
    if isinstance(value, Mapping):
        return {key: inner(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)([inner(item) for item in value])
    return copied(value, what)


def _held(model: BaseModel) -> dict[str, Any]:
    """Not `model_dump`, whose serializers may drop a field or change its type."""
    fields = {name: getattr(model, name) for name in type(model).model_fields}
    return fields | (model.model_extra or {})


def fields_of(value: Any, what: str) -> dict[str, Any] | None:
    """A copy of what a mapping, model or dataclass holds. Any other value has no fields."""
    if dataclasses.is_dataclass(type(value)):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    elif isinstance(value, BaseModel):
        value = value.root if isinstance(value, RootModel) else _held(value)
    return plain(value, what, models=True) if isinstance(value, Mapping) else None


def named(value: object, what: str) -> dict[str, Any]:
    """A copy of the values that a caller gave by name."""
    found = {} if value is None else fields_of(value, what)
    if found is None:
        raise AgentError("validation", f"{what} must be a mapping, not {type(value).__name__}")
    return found


def _merge(old: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
    """A dict merges key by key, at any depth. Any other value, even a model, replaces the old."""
    merged = dict(old)
    for key, value in new.items():
        under = old.get(key)
        if isinstance(value, dict) and dataclasses.is_dataclass(type(under)):
            under = fields_of(under, "the state")
        both = isinstance(value, dict) and isinstance(under, dict)
        merged[key] = _merge(cast(Any, under), value) if both else plain(value, "the state")
    return merged


def _tap(value: None, info: ValidationInfo) -> None:
    assert info.context is not None
    info.context.update(info.data)


class Schema:
    """A pydantic model, as the judge of a state whose required fields may not all have arrived."""

    def __init__(self, model: type[BaseModel]) -> None:
        self.model = model
        # pydantic gives no values when a field is missing, but it shows them to a later field.
        last: Any = Annotated[None, AfterValidator(_tap)], Field(None, validate_default=True)
        self._tapped = create_model(model.__name__, __base__=model, clickpen_tap=last)

    def defaults(self) -> dict[str, Any]:
        """The defaults that a first state merges into, as later changes would."""
        fields = self.model.model_fields.items()
        simple = {
            n: f
            for n, f in fields
            if not (f.is_required() or f.default_factory_takes_validated_data)
        }
        values = {
            name: field.get_default(call_default_factory=True) for name, field in simple.items()
        }
        return dict(plain(values, "a default"))

    def merged(self, old: dict[str, Any], new: dict[str, Any], strict: bool) -> dict[str, Any]:
        """The state after these changes, with its values converted and its defaults filled in."""
        state = _merge(old, new)
        try:
            whole: dict[str, Any] = plain(_validate(self.model, state, strict), "the state")
            return cast(dict[str, Any], _with_unknown(whole, state))
        except ValidationError as error:
            if wrong := [each for each in error.errors() if not _may_arrive(each)]:
                raise AgentError("validation", problems(wrong, "state")) from None
        valid: dict[str, Any] = {}
        with contextlib.suppress(ValidationError):
            _validate(self._tapped, state, strict, valid)
        return state | dict(_with_unknown(plain(valid, "the state"), state))


def _with_unknown(valid: Any, given: Any) -> Any:
    """A dataclass has no place for an unknown key, so one that was given any stays a dict."""
    if dataclasses.is_dataclass(type(valid)) and isinstance(given, dict):
        fields = {field.name: getattr(valid, field.name) for field in dataclasses.fields(valid)}
        kept = _with_unknown(fields, given)
        stray = getattr(valid, "__dict__", {}).keys() - fields.keys()  # as pydantic leaves them
        unknown = {key: item for key, item in given.items() if key in stray}
        return valid if kept == fields and not unknown else dict(plain(kept, "the state")) | unknown
    if isinstance(valid, dict) and isinstance(given, dict):
        return {key: _with_unknown(item, given.get(key)) for key, item in valid.items()}
    if type(valid) in (list, tuple) and type(given) in (list, tuple) and len(valid) == len(given):
        return type(valid)(map(_with_unknown, valid, given))
    return valid


def complete(model: type[M], state: dict[str, Any], strict: bool) -> M:
    """The state as an instance of its model, with no field missing."""
    try:
        return _validate(model, state, strict)
    except ValidationError as error:
        raise AgentError("validation", problems(error, "state")) from None


def _validate(model: type[M], state: dict[str, Any], strict: bool, context: object = None) -> M:
    forbid = strict or model.model_config.get("extra") == "forbid"
    given = plain(state, "the state")  # a validator may change what it is given
    try:
        return model.model_validate(
            given,
            extra="forbid" if forbid else "allow",
            by_alias=False,
            by_name=True,
            context=context,
        )
    except ValidationError:
        raise
    except Exception as error:
        why = f"a validator of {model.__name__} raised {explain(error)}"
        raise AgentError("validation", why) from error


def _may_arrive(error: Any) -> bool:
    """Whether a later merge could supply this. None reaches into a list."""
    absent = error["type"] in ("missing", "default_factory_not_called")
    return absent and all(isinstance(part, str) for part in error["loc"])
