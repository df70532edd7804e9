"""Built-in classifiers for a Router. Each has `routes`, which the Router checks when built."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal

from clickpen.flows.answer import Answer
from clickpen.llm.embedding import DEFAULT_MODEL, embedder
from clickpen.llm.model import Model
from clickpen.llm.output import parser_for
from clickpen.llm.text import fill_prompt


@dataclass(frozen=True)
class ByPattern:
    """Choose the first route whose regular expression is found in the question, ignoring case."""

    routes: Mapping[str, str | re.Pattern[str]]

    def __post_init__(self) -> None:
        compiled = {
            name: re.compile(pattern, re.IGNORECASE) if isinstance(pattern, str) else pattern
            for name, pattern in self.routes.items()
        }
        object.__setattr__(self, "routes", compiled)

    def __call__(self, question: str) -> str | None:
        return next((name for name, p in self.routes.items() if re.search(p, question)), None)


@dataclass(frozen=True)
class ByLength:
    """Choose the route with the lowest limit, in characters, that the question fits."""

    routes: Mapping[str, int]

    def __call__(self, question: str) -> str | None:
        fitting = (name for name, limit in self.routes.items() if len(question.strip()) <= limit)
        return min(fitting, key=self.routes.__getitem__, default=None)


@dataclass(frozen=True)
class ByExamples:
    """Choose the route whose example is closest in meaning, using a local embedding model.

    Args:
        threshold: The cosine similarity below which nothing is close enough.
        model: A hub repository or folder with `onnx/model.onnx` and `tokenizer.json`.
    """

    routes: Mapping[str, Sequence[str]]
    _: KW_ONLY
    threshold: float = 0.2
    model: str = DEFAULT_MODEL
    _vectors: dict[str, Any] = field(default_factory=dict, init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        if not self.routes or any(isinstance(e, str) or not e for e in self.routes.values()):
            raise ValueError("ByExamples gives each route a list of examples: {'chat': ['Hi']}")

    def __call__(self, question: str) -> str | None:
        embed = embedder(self.model)
        if not self._vectors:
            self._vectors.update({name: embed(texts) for name, texts in self.routes.items()})
        (query,) = embed([question])
        scores = {name: float((vectors @ query).max()) for name, vectors in self._vectors.items()}
        best = max(scores, key=scores.__getitem__)
        return best if scores[best] >= self.threshold else None


class ByModel(Answer[Any]):
    """Have a model choose among `routes`, which maps each route to its description.

    `output` may be a class with a `route` field. Its other fields are passed to the route.
    """

    model: Model | str | None = None
    routes: Mapping[str, str] = field(default_factory=dict)
    _: KW_ONLY
    output: Any = None
    prompt: str = "Do not answer the user. Choose the route that fits their last request:\n{routes}"

    def __post_init__(self) -> None:
        if not self.routes:
            raise ValueError("ByModel describes each route: ByModel(model, {'chat': 'small talk'})")
        if self.output is None:
            names: Any = Literal[tuple(self.routes)]
            object.__setattr__(self, "output", names)
        self._check_output()
        listed = "\n".join(f"- {name}: {about}" for name, about in self.routes.items())
        object.__setattr__(self, "system", self.system or fill_prompt(self.prompt, routes=listed))
        super().__post_init__()

    def _check_output(self) -> None:
        """Require a closed set of routes, so a near miss is corrected and takes no fallback."""
        schema = parser_for(self.output).schema
        root = schema.json if schema else {}
        fields = root.get("properties", {})
        route = fields.get("route") or fields.get("value") or {}
        route = root.get("$defs", {}).get(route.get("$ref", "").rpartition("/")[2], route)
        offered = route.get("enum") or [route.get("const")]
        if set(offered) != set(self.routes):
            raise TypeError(
                f"ByModel's output needs the field `route: Literal{list(self.routes)}`, "
                "or an enum with those values"
            )
