"""A typed function's JSON schema, and calls to it with validated arguments.

The run injects the parameters that are marked `Context[...]`, `State[...]` or `IdempotencyKey`.
They are absent from the schema, and arguments that name them are refused.

pydantic and griffe are imported on use, because they take longer to import than the rest of
clickpen. Hot paths use a plain `import`, which takes a third of the time of `from ... import`.
"""

import inspect
from collections.abc import Callable, Mapping
from enum import Enum
from functools import partial, wraps
from typing import (
    Annotated,
    Any,
    NoReturn,
    TypeAlias,
    TypeVar,
    cast,
    get_args,
    get_origin,
    get_type_hints,
)

from clickpen.threads import invoke

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])

TOOL_MARK = "_clickpen_tool"


class _Injected(Enum):
    CONTEXT = "context"
    STATE = "state"
    KEY = "key"

    def __get_pydantic_core_schema__(self, *_: object) -> NoReturn:
        marks = "State marks" if self is _Injected.STATE else "Context and IdempotencyKey mark"
        raise TypeError(f"{marks} a parameter, not a field inside one")


Context: TypeAlias = Annotated[T, _Injected.CONTEXT]
"""Marks the parameter that receives the run's context: `customer: Context[Customer]`."""

State: TypeAlias = Annotated[T, _Injected.STATE]
"""Marks the parameter that receives a stateless agent's state, as a model or a dict."""

IdempotencyKey: TypeAlias = Annotated[str, _Injected.KEY]
"""Marks the parameter that receives a key which stays the same if this call is repeated."""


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
        target = _called_function(source)
        if inspect.isgeneratorfunction(target) or inspect.isasyncgenfunction(target):
            raise TypeError(f"{self.name} is a generator: have it return its whole result")
        doc = inspect.getdoc(source) or (target.__doc__ if inspect.isfunction(target) else None)
        self.description, docs = _read_docstring(inspect.cleandoc(doc or ""))
        self.context_types: tuple[Any, ...] = ()
        self._function = function
        self._state_params: dict[str, tuple[Any, Any]] = {}  # name -> (TypeAdapter, default)
        self._injected: dict[str, _Injected] = {}
        self._fields: dict[str, str] = {}  # parameter name -> field of `_model`
        self._positional: list[str] = []

        hints = hints_of(function)
        partials = (layer for layer in layers(function) if isinstance(layer, partial))
        bound = {name for layer in partials for name in layer.keywords}
        fields: dict[str, Any] = {}
        for name, parameter in inspect.signature(function).parameters.items():
            if name in bound:  # A caller must not see or override what a partial has bound.
                continue
            if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                raise TypeError(f"{self.name} takes {parameter}: name each parameter instead")
            if parameter.kind is parameter.POSITIONAL_ONLY:
                self._positional.append(name)
            hint = hints.get(name, Any)
            default = ... if parameter.default is parameter.empty else parameter.default
            injected, inner = _find_injection(hint)
            if injected is _Injected.STATE:
                self._state_params[name] = TypeAdapter(inner), default
            elif injected:
                self._injected[name] = injected
                if injected is _Injected.CONTEXT:
                    self.context_types += (hint,)
            else:  # The name is an alias, so that a parameter may be `schema`, `json` or `_id`.
                self._fields[name] = field = f"field_{len(fields)}"
                doc_args: dict[str, Any] = {"description": docs[name]} if name in docs else {}
                fields[field] = (Annotated[hint, Field(alias=name, **doc_args)], default)
        self.takes_state = bool(self._state_params)
        try:
            self._model = create_model(self.name, __config__=ConfigDict(extra="forbid"), **fields)
            self.parameters: dict[str, Any] = json_schema(TypeAdapter(self._model))
        except PydanticUserError as error:
            raise TypeError(
                f"{self.name} has a parameter that JSON cannot express. Mark it Context[...] if "
                f"the run supplies it, or bind it with functools.partial. {error.message}"
            ) from None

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
        values = self.validate(arguments)
        for name in self._state_params:
            values[name] = self._state_argument(name, state)
        for name, injected in self._injected.items():
            values[name] = context if injected is _Injected.CONTEXT else key
        positional = [values.pop(name) for name in self._positional]
        return partial(self._function, *positional, **values)

    async def call(self, arguments: str, *, context: object = None, key: str = "") -> Any:
        """Validate the arguments and call the function. A sync function runs on a thread."""
        return await invoke(self.bind(arguments, context=context, key=key))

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


def hints_of(function: Callable[..., Any]) -> dict[str, Any]:
    """Return the resolved annotations of any callable."""
    target = _called_function(unwrap(function))
    try:
        return get_type_hints(target, include_extras=True)
    except NameError as error:
        raise TypeError(
            f"cannot read the annotations of {target.__qualname__}: {error}. "
            "Define or import that type at the top level of its module."
        ) from None


def context_parameters(function: Callable[..., Any]) -> dict[str, Any]:
    """Return the annotation of each parameter that is marked `Context[...]`, by name."""
    hints = hints_of(function).items()
    return {name: hint for name, hint in hints if _find_injection(hint)[0] is _Injected.CONTEXT}


async def call_with_context(function: Callable[..., Any], value: object, context: object) -> Any:
    """Call a sync or async function on one value, and inject the context if it asks for it."""
    return await invoke(function, value, **dict.fromkeys(context_parameters(function), context))


def layers(function: Any) -> list[Any]:
    """Return a callable and everything under its decorators and partials, outermost first."""
    attribute = "func" if isinstance(function, partial) else "__wrapped__"
    inner = getattr(function, attribute, None)
    return [function, *layers(inner)] if inner else [function]


def unwrap(function: Any) -> Any:
    return layers(function)[-1]


def _called_function(source: Any) -> Any:
    """Return the function that runs when this function, class or object is called."""
    if inspect.isroutine(source):
        return source
    return source.__init__ if inspect.isclass(source) else type(source).__call__


def _find_injection(hint: Any, seen: tuple[Any, ...] = ()) -> tuple[_Injected | None, Any]:
    """Return a hint's marker and the type that it marks, looking through aliases and unions."""
    if hint in seen:
        return None, hint
    if get_origin(hint) is Annotated:
        for marker in hint.__metadata__:
            if isinstance(marker, _Injected):
                if isinstance(hint.__origin__, TypeVar) and not seen:
                    kind, alias = marker.value, marker.value.title()
                    raise TypeError(f"{alias} needs the {kind}'s type, as in {alias}[Customer]")
                return marker, hint.__origin__
    aliased = [getattr(hint, name, None) for name in ("__value__", "__supertype__", "__bound__")]
    for inner in filter(None, (*get_args(hint), *aliased)):
        marker, marked_type = _find_injection(inner, (*seen, hint))
        if marker:
            return marker, marked_type
    return None, hint


def json_schema(adapter: Any) -> dict[str, Any]:
    """Return a pydantic TypeAdapter's JSON schema, without titles, for a model to read."""
    from pydantic.json_schema import GenerateJsonSchema

    class Untitled(GenerateJsonSchema):  # A title repeats the name, and costs tokens on each call.
        def field_title_should_be_set(self, schema: Any) -> bool:
            return False

    schema: dict[str, Any] = adapter.json_schema(schema_generator=Untitled)
    schema.pop("title", None)
    return schema


def format_validation_errors(error: Any, whole: str) -> str:
    """Format a ValidationError, or a list of its errors, on one line. `whole` names the root."""
    errors = error if isinstance(error, list) else error.errors()
    parts = [f"{'.'.join(map(str, item['loc'])) or whole}: {item['msg']}" for item in errors[:20]]
    if len(errors) > 20:
        parts.append(f"and {len(errors) - 20} more")
    return "; ".join(parts)


def to_text(value: object) -> str:
    """Return a string unchanged, and any other value as JSON."""
    if isinstance(value, str):
        return value
    import pydantic_core

    try:
        return pydantic_core.to_json(value, fallback=str).decode()
    except ValueError:  # The call took effect, so an unserializable result must not fail it.
        return repr(value)


def _read_docstring(text: str) -> tuple[str, dict[str, str]]:
    """Return the function's and the parameters' descriptions, in Google, NumPy or Sphinx style."""
    if "\n" not in text:
        return text, {}
    import griffe

    for style in (griffe.Parser.google, griffe.Parser.numpy, griffe.Parser.sphinx):
        sections = griffe.Docstring(text).parse(style, warnings=False)
        descriptions = {
            parameter.name: parameter.description
            for section in sections
            if isinstance(section, griffe.DocstringSectionParameters)
            for parameter in section.value
        }
        if descriptions:
            prose = [s.value for s in sections if isinstance(s, griffe.DocstringSectionText)]
            return "\n\n".join(prose).strip(), descriptions
    return text, {}
