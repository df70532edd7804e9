"""Splits a docstring, in Google, NumPy or Sphinx style, into descriptions for a model to read.

Nothing is lost: a part that is not understood as describing parameters stays as it was written.
"""

import ast
import inspect
import re
import textwrap
from collections.abc import Collection
from contextlib import suppress
from functools import lru_cache
from itertools import pairwise
from typing import Any

_NUMPY_SECTION = re.compile(r"^(?=\S.*\n-{3,}\s*$)", re.MULTILINE)
_UNINDENTED = re.compile(r"^(?=\S)", re.MULTILINE)


def read_docstring(text: str, names: Collection[str]) -> tuple[str, dict[str, str]]:
    """Return the function's description, and those of the parameters with these names."""
    if "\n" not in text:
        return text, {}
    opening, *sections = _NUMPY_SECTION.split(text)
    blocks = [(b, "sphinx" if b.startswith(":") else "google") for b in _UNINDENTED.split(opening)]
    kept, descriptions = [], dict[str, str]()
    for block, style in [*blocks, *((section, "numpy") for section in sections)]:
        found = _parameters(block, style)
        if found and all(name in names for name in found):
            descriptions |= found
        elif not block.startswith(":type "):  # The schema has the type.
            kept.append(block)
    return "".join(kept).strip(), descriptions


def docstring_of(source: Any, called: Any) -> str:
    """Return a callable's docstring, with that of the `__init__` or `__call__` that is `called`."""
    if inspect.isroutine(source):
        return inspect.getdoc(source) or ""
    owner = source if inspect.isclass(source) else type(source)
    own = inspect.getdoc(source)
    if any(_is_pydantics(base) and inspect.getdoc(base) == own for base in owner.__mro__):
        own = None
    is_users = inspect.isfunction(called) and not _is_pydantics(called)
    more = inspect.cleandoc(called.__doc__ or "") if is_users else ""
    return "\n\n".join(filter(None, dict.fromkeys([own, more])))


def _is_pydantics(value: Any) -> bool:
    return str(value.__module__).startswith("pydantic.")


@lru_cache(maxsize=1024)
def attribute_docstrings(cls: Any) -> dict[str, str]:
    """Return the strings that follow a class's fields in its source, if that can be found."""
    found = {}
    for base in reversed(cls.__mro__):
        if not vars(base).get("__annotations__") or _is_pydantics(base):
            continue
        if base.__module__ == "clickpen.functions":
            continue  # A function's parameters have no source, and the search for it is slow.
        with suppress(OSError, TypeError, SyntaxError):
            definition: Any = ast.parse(textwrap.dedent(inspect.getsource(base))).body[0]
            for pair in pairwise(definition.body):
                match pair:
                    case ast.AnnAssign(ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                        found[name] = inspect.cleandoc(text)
    return found


def _parameters(block: str, style: str) -> dict[str, str]:
    """Return a block's parameters, or nothing unless each of its entries describes one."""
    heading, _, body = block.partition("\n")
    if style == "google":
        body = body.strip("\n")
        if not (heading.rstrip().endswith(":") and body.strip()):
            return {}
        block = f"{heading.rstrip()}\n{body}"
    import griffe

    kinds = griffe.DocstringSectionParameters | griffe.DocstringSectionOtherParameters
    _, *sections = griffe.Docstring(f"Summary.\n\n{block}").parse(
        griffe.Parser(style), warnings=False
    )
    if len(sections) != 1 or not isinstance(sections[0], kinds):
        return {}
    found = {entry.name.lstrip("*"): entry.description.strip() for entry in sections[0].value}
    lines = body.splitlines()[style == "numpy" :]
    indents = [len(line) - len(line.lstrip()) for line in lines if line.strip()]
    skipped_some = style != "sphinx" and indents and indents.count(min(indents)) > len(found)
    return {} if skipped_some else found
