"""A typed function seen from outside: its JSON schema, and a call with validated arguments.

Parameters marked `Context[...]`, `State[...]` or `IdempotencyKey` are supplied by the run. They are
absent from the schema, and arguments that name them are refused. pydantic and griffe are imported
on use, because they cost more to import than the rest of clickpen. Where each call passes, that is
a plain `import`, which takes a third of the time of `from ... import`.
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


class _Supplied(Enum):
    CONTEXT = "context"
    STATE = "state"
    KEY = "key"

    def __get_pydantic_core_schema__(self, *_: object) -> NoReturn:
        marks = "State marks" if self is _Supplied.STATE else "Context and IdempotencyKey mark"
        raise TypeError(f"{marks} a parameter, not a field inside one")


Context: TypeAlias = Annotated[T, _Supplied.CONTEXT]
"""Marks the parameter that receives the run's context: `customer: Context[Customer]`."""

State: TypeAlias = Annotated[T, _Supplied.STATE]
"""Marks the parameter that receives a stateless agent's state, as a model or a dict."""

IdempotencyKey: TypeAlias = Annotated[str, _Supplied.KEY]
"""Marks the parameter that receives a key which stays the same if this call is repeated."""


class InvalidArguments(ValueError):
    """The arguments do not fit the function, which therefore did not run."""


class Function:
    """A function with its name, description and parameter schema worked out once."""

    def __init__(self, function: Callable[..., Any]) -> None:
        from pydantic import ConfigDict, Field, PydanticUserError, TypeAdapter, create_model

        if not callable(function):
            raise TypeError(f"expected a function, not {function!r}")
        source = layers(function)[-1]
        self.name: str = getattr(source, "__name__", type(source).__name__)
        code = _code(source)
        if inspect.isgeneratorfunction(code) or inspect.isasyncgenfunction(code):
            raise TypeError(f"{self.name} is a generator: have it return its whole result")
        doc = inspect.getdoc(source) or (code.__doc__ if inspect.isfunction(code) else None)
        self.description, described = _read_docstring(inspect.cleandoc(doc or ""))
        self.context_types: tuple[Any, ...] = ()
        self.takes_state = False
        self._function = function
        self._states: dict[str, tuple[Any, Any]] = {}  # the adapter and the default of each
        self._supplied: dict[str, _Supplied] = {}
        self._fields: dict[str, str] = {}
        self._positional: list[str] = []

        hints = hints_of(function)
        partials = (layer for layer in layers(function) if isinstance(layer, partial))
        bound = {name for layer in partials for name in layer.keywords}
        fields: dict[str, Any] = {}
        for name, parameter in inspect.signature(function).parameters.items():
            if name in bound:  # what the user fixed is not the caller's to see or change
                continue
            if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                raise TypeError(f"{self.name} takes {parameter}: name each parameter instead")
            if parameter.kind is parameter.POSITIONAL_ONLY:
                self._positional.append(name)
            hint = hints.get(name, Any)
            default = ... if parameter.default is parameter.empty else parameter.default
            supplied, inner = _supplied(hint)
            if supplied is _Supplied.STATE:
                self._states[name], self.takes_state = (TypeAdapter(inner), default), True
                continue
            if supplied:
                self._supplied[name] = supplied
                self.context_types += (hint,) if supplied is _Supplied.CONTEXT else ()
                continue
            # Fields go by alias, so that a parameter may be called `schema`, `json` or `_id`.
            self._fields[name] = field = f"field_{len(fields)}"
            about: dict[str, Any] = {"description": described[name]} if name in described else {}
            fields[field] = (Annotated[hint, Field(alias=name, **about)], default)
        try:
            self._model = create_model(self.name, __config__=ConfigDict(extra="forbid"), **fields)
            self.parameters: dict[str, Any] = json_schema(TypeAdapter(self._model))
        except PydanticUserError as error:
            raise TypeError(
                f"{self.name} has a parameter that JSON cannot express. Mark it Context[...] if "
                f"the run supplies it, or bind it with functools.partial. {error.message}"
            ) from None

    def validate(self, arguments: str | Mapping[str, Any]) -> dict[str, Any]:
        """Python values for a JSON object or a mapping of arguments, or `InvalidArguments`."""
        import pydantic_core

        validator = self._model.__pydantic_validator__
        try:
            if isinstance(arguments, str):
                values = validator.validate_json(arguments)
            else:
                values = validator.validate_python(arguments)
        except pydantic_core.ValidationError as error:
            why = problems(error, "arguments")
            raise InvalidArguments(f"{self.name} did not run. {why}") from None
        return {name: getattr(values, field) for name, field in self._fields.items()}

    @property
    def defaults(self) -> dict[str, Any]:
        """The values of the parameters that need not be given."""
        fields = {name: self._model.model_fields[field] for name, field in self._fields.items()}
        optional = {name: field for name, field in fields.items() if not field.is_required()}
        return {name: f.get_default(call_default_factory=True) for name, f in optional.items()}

    def bind(
        self,
        arguments: str | Mapping[str, Any],
        *,
        context: object = None,
        key: str = "",
        state: Mapping[str, Any] | None = None,
    ) -> Callable[[], Any]:
        """The function with all that it takes, validated and ready to call."""
        values = self.validate(arguments)
        for name in self._states:
            values[name] = self._state(name, state)
        for name, supplied in self._supplied.items():
            values[name] = context if supplied is _Supplied.CONTEXT else key
        positional = [values.pop(name) for name in self._positional]
        return partial(self._function, *positional, **values)

    async def call(self, arguments: str, *, context: object = None, key: str = "") -> Any:
        """Validate the arguments, then run the function; a plain one runs on a thread."""
        return await invoke(self.bind(arguments, context=context, key=key))

    def _state(self, name: str, state: Mapping[str, Any] | None) -> Any:
        """A tool has no agent, so it gets the parameter's default, or else an empty state."""
        from pydantic import ValidationError

        adapter, default = self._states[name]
        if state is None and default is not ...:
            return default
        try:
            return adapter.validate_python(state or {}, by_alias=False, by_name=True)
        except ValidationError as error:
            why = f"The state does not fit its parameter {name!r}. {problems(error, 'state')}"
            if state is None:
                why += f". A tool has no state: give {name!r} a default, or bind it with partial"
            raise InvalidArguments(f"{self.name} did not run. {why}") from None


def mark(function: F, attribute: str, options: dict[str, Any]) -> F:
    """A wrapper that carries options: a bound method takes no attribute, and others may use it."""

    def plain(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    async def awaiting(*args: Any, **kwargs: Any) -> Any:
        return await function(*args, **kwargs)

    marked = wraps(function)(awaiting if inspect.iscoroutinefunction(function) else plain)
    setattr(marked, attribute, options)
    return cast(F, marked)


def marks_of(function: Callable[..., Any], attribute: str) -> dict[str, Any]:
    """The options of a callable's outermost mark of this kind."""
    marks = (getattr(layer, attribute) for layer in layers(function) if hasattr(layer, attribute))
    return next(marks, {})


def hints_of(function: Callable[..., Any]) -> dict[str, Any]:
    """The annotations of any callable."""
    code = _code(layers(function)[-1])
    try:
        return get_type_hints(code, include_extras=True)
    except NameError as error:
        raise TypeError(
            f"cannot read the annotations of {code.__qualname__}: {error}. "
            "Define or import that type at the top level of its module."
        ) from None


def context_of(function: Callable[..., Any]) -> dict[str, Any]:
    """The parameters of any callable that are marked `Context[...]`, and their types."""
    hints = hints_of(function)
    return {name: hint for name, hint in hints.items() if _supplied(hint)[0] is _Supplied.CONTEXT}


async def apply(function: Callable[..., Any], value: object, context: object) -> Any:
    """Call a function, sync or async, on one value, with the context if it asks for that."""
    return await invoke(function, value, **dict.fromkeys(context_of(function), context))


def layers(function: Any) -> list[Any]:
    """A callable, and what is under each of its decorators and partials."""
    found = [function]
    while inner := getattr(
        found[-1], "func" if isinstance(found[-1], partial) else "__wrapped__", None
    ):
        found.append(inner)
    return found


def _code(source: Any) -> Any:
    """The function that a call of a function, class or object runs."""
    if inspect.isroutine(source):
        return source
    return source.__init__ if inspect.isclass(source) else type(source).__call__


def _supplied(hint: Any, seen: tuple[Any, ...] = ()) -> tuple[_Supplied | None, Any]:
    """The mark on a parameter and the type in it, also behind an alias or in `... | None`."""
    if hint in seen:
        return None, hint
    if get_origin(hint) is Annotated:
        for each in hint.__metadata__:
            if isinstance(each, _Supplied):
                if isinstance(hint.__origin__, TypeVar) and not seen:
                    name = each.value.title()
                    raise TypeError(f"{name} needs the {each.value}'s type, as in {name}[Customer]")
                return each, hint.__origin__
    behind = [getattr(hint, name, None) for name in ("__value__", "__supertype__", "__bound__")]
    inner = (_supplied(each, (*seen, hint)) for each in filter(None, (*get_args(hint), *behind)))
    return next((found for found in inner if found[0]), (None, hint))


def json_schema(adapter: Any) -> dict[str, Any]:
    """The schema of a pydantic TypeAdapter, for a model to read."""
    from pydantic.json_schema import GenerateJsonSchema

    class Untitled(GenerateJsonSchema):  # a title repeats the name, and costs tokens on each call
        def field_title_should_be_set(self, schema: Any) -> bool:
            return False

    schema: dict[str, Any] = adapter.json_schema(schema_generator=Untitled)
    schema.pop("title", None)
    return schema


def problems(error: Any, whole: str) -> str:
    """A pydantic ValidationError, or some of its errors, on one line. `whole` names the value."""
    found = error if isinstance(error, list) else error.errors()
    lines = [f"{'.'.join(map(str, each['loc'])) or whole}: {each['msg']}" for each in found[:20]]
    return "; ".join(lines + [f"and {len(found) - 20} more"] * (len(found) > 20))


def to_text(value: object) -> str:
    """A string as it is, and anything else as JSON."""
    if isinstance(value, str):
        return value
    import pydantic_core

    try:
        return pydantic_core.to_json(value, fallback=str).decode()
    except ValueError:  # the work is done, so an awkward value must not read as its failure
        return repr(value)


def _read_docstring(text: str) -> tuple[str, dict[str, str]]:
    """The description, and that of each parameter, from Google, NumPy or Sphinx style."""
    if "\n" not in text:
        return text, {}
    import griffe

    for style in (griffe.Parser.google, griffe.Parser.numpy, griffe.Parser.sphinx):
        sections = griffe.Docstring(text).parse(style, warnings=False)
        described = {
            parameter.name: parameter.description
            for section in sections
            if isinstance(section, griffe.DocstringSectionParameters)
            for parameter in section.value
        }
        if described:
            prose = [s.value for s in sections if isinstance(s, griffe.DocstringSectionText)]
            return "\n\n".join(prose).strip(), described
    return text, {}
