"""A typed function's JSON schema, and calls to it with validated arguments.

The parameters that `injection` supplies are absent from the schema, and arguments that name them
are refused.

pydantic and griffe are imported on use, because they take longer to import than the rest of
clickpen. Hot paths use a plain `import`, which takes a third of the time of `from ... import`.
"""

import dataclasses
import inspect
from collections.abc import Callable, Mapping, Sequence, Set, ValuesView
from contextlib import suppress
from functools import partial, wraps
from types import SimpleNamespace
from typing import Annotated, Any, TypeVar, Unpack, cast, get_origin

from clickpen.docstrings import docstring_of, read_docstring
from clickpen.injection import (
    Injector,
    Source,
    bound_names,
    called_function,
    find_injection,
    hints_of,
    layers,
    unwrap,
)
from clickpen.json_schemas import describe, for_pydantic, json_schema
from clickpen.threads import invoke

F = TypeVar("F", bound=Callable[..., Any])

TOOL_MARK = "_clickpen_tool"
_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
# These give the data of numpy and torch, polars, Arrow, and a row of SQLAlchemy.
_DATA_METHODS = ("tolist", "to_dicts", "to_pylist", "to_list", "_asdict")
_MISSING = ("NAType", "NaTType")  # the missing values of pandas


class InvalidArguments(ValueError):
    """The arguments do not fit the function, which therefore did not run."""


class Function:
    """A function with its name, description and parameter schema, which are computed once."""

    def __init__(self, function: Callable[..., Any]) -> None:
        from pydantic import ConfigDict, Field, PydanticUserError, TypeAdapter, create_model

        if not callable(function):
            raise TypeError(f"expected a function, not {function!r}")
        source = unwrap(function)
        self.name: str = getattr(source, "__name__", type(source).__name__)
        target = called_function(source)
        if inspect.isgeneratorfunction(target) or inspect.isasyncgenfunction(target):
            raise TypeError(f"{self.name} is a generator: have it return its whole result")
        parameters = inspect.signature(function).parameters
        names = {*parameters, *inspect.signature(source).parameters}
        self.description, docs = read_docstring(docstring_of(source, target), names)
        self._function = function
        self._state_params: dict[str, tuple[Any, Any]] = {}  # name -> (TypeAdapter, default)
        self._fields: dict[str, str] = {}  # parameter name -> field of `_model`
        self._positional: list[str] = []

        hints, bound, injected = hints_of(function), bound_names(function), {}
        if declared := getattr(source, "model_fields", None) if inspect.isclass(source) else None:
            # A pydantic model's `__init__` has no annotations of its fields.
            hints = {f.alias or name: f.rebuild_annotation() for name, f in declared.items()}
            docs = {f.alias or name: f.description or "" for name, f in declared.items()} | docs
        fields: dict[str, Any] = {}
        for name, parameter in parameters.items():
            if name in bound:
                continue
            if parameter.kind in _VARIADIC:
                if _is_spare(parameter, parameters, hints.get(name)):
                    continue
                raise TypeError(f"{self.name} takes {parameter}: name each parameter instead")
            if parameter.kind is parameter.POSITIONAL_ONLY:
                self._positional.append(name)
            hint = hints.get(name, Any)
            default = ... if parameter.default is parameter.empty else parameter.default
            if (found := find_injection(hint)) and found.source is Source.STATE:
                self._state_params[name] = TypeAdapter(for_pydantic(found.type)), default
            elif found:
                injected[name] = found
            else:  # The name is an alias, so that a parameter may be `schema`, `json` or `_id`.
                self._fields[name] = field = f"field_{len(fields)}"
                fields[field] = (Annotated[for_pydantic(hint), Field(alias=name)], default)
        self.takes_state = bool(self._state_params)
        self._injector = Injector(injected)
        self.context_types = self._injector.context_types
        self.live_types = self._injector.live_types
        self.memory_types = self._injector.memory_types
        try:
            self._model = create_model(self.name, __config__=ConfigDict(extra="forbid"), **fields)
            self.parameters: dict[str, Any] = json_schema(TypeAdapter(self._model))
        except PydanticUserError as error:
            raise TypeError(
                f"{self.name} has a parameter that JSON cannot express. Mark it Context[...] or "
                f"Live[...] if the run supplies it, or bind it with functools.partial. "
                f"{error.message}"
            ) from None
        for name, text in docs.items():
            describe(self.parameters, name, text)

    def validate(self, arguments: str | Mapping[str, Any]) -> dict[str, Any]:
        """Convert a JSON object or a mapping to Python arguments, or raise `InvalidArguments`."""
        import pydantic_core

        validator = self._model.__pydantic_validator__
        try:
            if isinstance(arguments, str):
                values = validator.validate_json(arguments)
            else:
                values = validator.validate_python(arguments)
        except pydantic_core.ValidationError as error:
            reason = format_validation_errors(error, "arguments")
            raise InvalidArguments(f"{self.name} did not run. {reason}") from None
        return {name: getattr(values, field) for name, field in self._fields.items()}

    @property
    def defaults(self) -> dict[str, Any]:
        """The default value of each optional parameter."""
        fields = ((name, self._model.model_fields[field]) for name, field in self._fields.items())
        optional = {name: field for name, field in fields if not field.is_required()}
        return {name: f.get_default(call_default_factory=True) for name, f in optional.items()}

    def bind(
        self,
        arguments: str | Mapping[str, Any],
        *,
        context: object = None,
        key: str = "",
        state: Mapping[str, Any] | None = None,
    ) -> Callable[[], Any]:
        """Validate the arguments, add the injected ones, and return a call that takes none."""
        values = self._values(arguments, context, key, state)
        if self.live_types:
            return partial(self._call_with_clients, values, context)
        positional = [values.pop(name) for name in self._positional]
        return partial(self._function, *positional, **values)

    async def call(self, arguments: str, *, context: object = None, key: str = "") -> Any:
        """Validate the arguments and call the function. A sync function runs on a thread."""
        return await invoke(self.bind(arguments, context=context, key=key))

    def _values(
        self,
        arguments: str | Mapping[str, Any],
        context: object,
        key: str,
        state: Mapping[str, Any] | None,
    ) -> dict[str, Any]:
        values = self.validate(arguments)
        for name in self._state_params:
            values[name] = self._state_argument(name, state)
        if self._injector.parameters:
            values |= self._injector.values(context, key)
        return values

    async def _call_with_clients(self, values: dict[str, Any], context: object) -> Any:
        values = values | await self._injector.clients(context)
        positional = [values.pop(name) for name in self._positional]
        return await invoke(self._function, *positional, **values)

    def _state_argument(self, name: str, state: Mapping[str, Any] | None) -> Any:
        """Validate the state. A tool has none, so it gets the default or else an empty state."""
        from pydantic import ValidationError

        adapter, default = self._state_params[name]
        if state is None and default is not ...:
            return default
        try:
            return adapter.validate_python(state or {}, by_alias=False, by_name=True)
        except ValidationError as error:
            problems = format_validation_errors(error, "state")
            reason = f"The state does not fit its parameter {name!r}. {problems}"
            if state is None:
                reason += f". A tool has no state: give {name!r} a default, or bind it with partial"
            raise InvalidArguments(f"{self.name} did not run. {reason}") from None


def _is_spare(parameter: inspect.Parameter, every: Mapping[str, Any], hint: Any) -> bool:
    """Return True for a `**kwargs`, or the `*args` before one, that the caller need not fill."""
    kinds = [each.kind for each in every.values()]
    if get_origin(hint) is Unpack:
        return False
    if parameter.kind is parameter.VAR_POSITIONAL and (
        hint not in (None, Any, object) or parameter.VAR_KEYWORD not in kinds
    ):
        return False
    return parameter.name.startswith("_") or any(kind not in _VARIADIC for kind in kinds)


def mark(function: F, attribute: str, options: dict[str, Any]) -> F:
    """Return a wrapper with this attribute set. The function may be shared, or a bound method."""

    def sync_wrapper(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    async def async_wrapper(*args: Any, **kwargs: Any) -> Any:
        return await function(*args, **kwargs)

    wrapper = async_wrapper if inspect.iscoroutinefunction(function) else sync_wrapper
    marked = wraps(function)(wrapper)
    setattr(marked, attribute, options)
    return cast(F, marked)


def marks_of(function: Callable[..., Any], attribute: str) -> dict[str, Any]:
    """Return the options of the outermost `mark` with this attribute, or an empty dict."""
    marks = (getattr(layer, attribute) for layer in layers(function) if hasattr(layer, attribute))
    return next(marks, {})


def format_validation_errors(error: Any, whole: str) -> str:
    """Format a ValidationError, or a list of its errors, on one line. `whole` names the root."""
    errors = error if isinstance(error, list) else error.errors()
    parts = [f"{'.'.join(map(str, item['loc'])) or whole}: {item['msg']}" for item in errors[:20]]
    if len(errors) > 20:
        parts.append(f"and {len(errors) - 20} more")
    return "; ".join(parts)


def to_text(value: object) -> str:
    """Return a string unchanged, a pandas table as CSV, and any other value as JSON."""
    if isinstance(value, str):
        return value
    import pydantic_core

    # The call took effect, so an unserializable result must not fail it.
    with suppress(ValueError):
        if hasattr(type(value), "iloc"):
            return str(as_data(value))
        return pydantic_core.to_json(value, fallback=as_data).decode()
    if isinstance(value, dict | list | tuple) or dataclasses.is_dataclass(type(value)):
        with suppress(ValueError, RecursionError):
            return pydantic_core.to_json(_part_by_part(value)).decode()
    return repr(value)


def _part_by_part(value: Any) -> object:
    """Return a value's JSON data, in which only the parts that have none are given by `repr`."""
    import pydantic_core

    if dataclasses.is_dataclass(type(value)):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, dict):
        return {str(_part_by_part(key)): _part_by_part(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_part_by_part(item) for item in value]
    try:
        return pydantic_core.from_json(pydantic_core.to_json(value, fallback=as_data))
    except ValueError:
        return None if type(value).__name__ in _MISSING else repr(value)


def as_data(value: Any) -> object:
    """Return the data in a value that pydantic does not know, since `str` may leave most out."""
    cls = type(value)
    if cls.__name__ in _MISSING:
        return None
    if fields := getattr(cls, "__attrs_attrs__", None):  # A field that hides its text may be a key.
        return {field.name: getattr(value, field.name) for field in fields if field.repr is True}
    if hasattr(cls, "iloc"):  # CSV keeps a pandas index, and takes a column of any type.
        return value.to_csv(lineterminator="\n")
    if getattr(getattr(value, "dtype", None), "kind", None) in ("m", "M"):
        value = value.astype(str)  # numpy would give its finer times as bare integers.
    for method in _DATA_METHODS:
        if hasattr(cls, method) and type(data := getattr(value, method)()) is not cls:
            return data
    if hasattr(cls, "keys") and hasattr(cls, "__getitem__"):  # any mapping, or a database's row
        return dict(value)
    if isinstance(value, Set | Sequence | ValuesView):
        return list(value)
    if isinstance(value, SimpleNamespace):
        return vars(value)
    return str(value)
