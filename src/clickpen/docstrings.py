"""Splits a docstring, in Google, NumPy or Sphinx style, into descriptions for a model to read.

Nothing is lost: a part that is not understood as describing parameters stays as it was written.
"""

import re
from collections.abc import Collection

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
