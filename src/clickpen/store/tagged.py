"""Reading the codec's JSON without the machine, and so without the classes that it names."""

from typing import Any

from clickpen.store.codec import SEQ, bare, compact

LISTS = ("tuple", "set", "frozenset", SEQ)


def every(tag: str, node: Any) -> list[Any]:
    """The contents of each outermost value of this class, among these nodes by name."""
    found, pending = [], list(node.values())
    for each in pending:
        if isinstance(each, list):
            pending += each
        elif isinstance(each, dict):
            ((name, contents),) = each.items()
            if name == tag:
                found.append(contents)
            else:
                pending += contents.values() if isinstance(contents, dict) else [contents]
    return found


def main_chain(snapshot: dict[str, Any]) -> dict[str, Any] | None:
    """The fields of the chain of a run's outcome, or else of the longest in its flows' data."""
    run = snapshot["@Snapshot"]
    data = [frame["@Frame"]["data"] for frame in reversed(run["frames"]["tuple"])]
    found = every("@Chain", {"": run["outcome"]}) or every("@Chain", {"": data})
    return max(found, key=lambda chain: len(chain["messages"][SEQ]), default=None)


def stored_state(state: Any) -> str:
    """A state's name."""
    if not isinstance(state, dict):
        return str(state)
    ((tag, contents),) = state.items()
    return contents if isinstance(contents, str) else f"{tag}({compact(contents)[1:-1]})"


def plain(node: Any) -> Any:
    """A value as ordinary JSON, without its classes."""
    if isinstance(node, list):
        return [plain(item) for item in node]
    if not isinstance(node, dict):
        return node
    ((tag, contents),) = node.items()
    if tag in ("date", "time", "datetime") and isinstance(contents, list):
        return contents[0]
    if not isinstance(contents, dict):
        return plain(contents)
    fields = {name: plain(item) for name, item in contents.items()}
    return fields if tag == "dict" else bare(fields)


def spoken(node: Any) -> str:
    """A value much as Python prints it, less its chains and the empty fields of our own classes."""
    if isinstance(node, list):
        return f"[{', '.join(map(spoken, node))}]"
    if not isinstance(node, dict):
        return repr(node)
    ((tag, contents),) = node.items()
    if tag == "@Chain":
        return f"<{len(contents['messages'][SEQ])} messages>"
    if tag in LISTS or not isinstance(contents, dict):
        return spoken(contents) if tag in LISTS else f"{tag.lstrip('@')}({spoken(contents)})"
    if tag == "dict":
        return f"{{{', '.join(f'{key!r}: {spoken(item)}' for key, item in contents.items())}}}"
    unset: tuple[Any, ...] = (None, "", {"tuple": []}) if tag[0] == "@" else ()
    fields = [f"{k}={spoken(v)}" for k, v in contents.items() if v not in unset and k[0] != "$"]
    return f"{tag.lstrip('@')}({', '.join([*map(spoken, contents.get('$args', ())), *fields])})"
