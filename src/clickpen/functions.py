"""A typed function seen from outside: its JSON schema, and a call with validated arguments.

Parameters marked `Context[...]` or `IdempotencyKey` are supplied by the run. They are absent from
the schema, and arguments that name them are refused. pydantic and griffe are imported on use,
because they cost more to import than the rest of clickpen.
"""

import inspect
from collections.abc import Callable
from enum import Enum
from functools import partial
from typing import (
    Annotated,
    Any,
    NoReturn,
    TypeAlias,
    TypeVar,
    get_args,
    get_origin,
    get_type_hints,
)

from clickpen.threads import invoke

T = TypeVar("T")


class _Supplied(Enum):
    CONTEXT = "context"
    KEY = "key"

    def __get_pydantic_core_schema__(self, *_: object) -> NoReturn:
        raise TypeError("Context and IdempotencyKey mark a parameter, not a field inside one")


Context: TypeAlias = Annotated[T, _Supplied.CONTEXT]
"""Marks the parameter that receives the run's context: `customer: Context[Customer]`."""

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
        self._function = function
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
            if supplied := _supplied(hint):
                self._supplied[name] = supplied
                self.context_types += (hint,) if supplied is _Supplied.CONTEXT else ()
                continue
            # Fields go by alias, so that a parameter may be called `schema`, `json` or `_id`.
            self._fields[name] = field = f"field_{len(fields)}"
            about: dict[str, Any] = {"description": described[name]} if name in described else {}
            default = ... if parameter.default is parameter.empty else parameter.default
            fields[field] = (Annotated[hint, Field(alias=name, **about)], default)
        try:
            self._model = create_model(self.name, __config__=ConfigDict(extra="forbid"), **fields)
            self.parameters: dict[str, Any] = json_schema(TypeAdapter(self._model))
        except PydanticUserError as error:
            raise TypeError(
                f"{self.name} has a parameter that JSON cannot express. Mark it Context[...] if "
                f"the run supplies it, or bind it with functools.partial. {error.message}"
            ) from None

    def validate(self, arguments: str) -> dict[str, Any]:
        """Python values for a JSON object of arguments, or `InvalidArguments`."""
        from pydantic import ValidationError

        try:
            values = self._model.model_validate_json(arguments)
        except ValidationError as error:
            why = problems(error, "arguments")
            raise InvalidArguments(f"{self.name} did not run. {why}") from None
        return {name: getattr(values, field) for name, field in self._fields.items()}

    async def call(self, arguments: str, *, context: object = None, key: str = "") -> Any:
        """Validate the arguments, then run the function; a plain one runs on a thread."""
        values = self.validate(arguments)
        for name, supplied in self._supplied.items():
            values[name] = context if supplied is _Supplied.CONTEXT else key
        positional = [values.pop(name) for name in self._positional]
        return await invoke(self._function, *positional, **values)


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
    return {name: hint for name, hint in hints.items() if _supplied(hint) is _Supplied.CONTEXT}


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


def _supplied(hint: Any, seen: tuple[Any, ...] = ()) -> _Supplied | None:
    """The mark on a parameter, also behind an alias or in `Context[Customer] | None`."""
    if hint in seen:
        return None
    if get_origin(hint) is Annotated:
        for mark in hint.__metadata__:
            if isinstance(mark, _Supplied):
                if isinstance(hint.__origin__, TypeVar) and not seen:
                    raise TypeError("Context needs the context's type, as in Context[Customer]")
                return mark
    behind = [getattr(hint, name, None) for name in ("__value__", "__supertype__", "__bound__")]
    inner = filter(None, (*get_args(hint), *behind))
    return next(filter(None, (_supplied(each, (*seen, hint)) for each in inner)), None)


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
    """A pydantic ValidationError on one line. `whole` names the value itself."""
    found = error.errors()
    lines = [f"{'.'.join(map(str, each['loc'])) or whole}: {each['msg']}" for each in found[:20]]
    return "; ".join(lines + [f"and {len(found) - 20} more"] * (len(found) > 20))


def to_text(value: object) -> str:
    """A string as it is, and anything else as JSON."""
    from pydantic_core import to_json

    if isinstance(value, str):
        return value
    try:
        return to_json(value, fallback=str).decode()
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
