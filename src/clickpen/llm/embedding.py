"""Sentence embeddings from a local ONNX model, mean-pooled and normalized to unit length."""

import threading
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from clickpen.llm.errors import ModelError, missing_extra

DEFAULT_MODEL = "Xenova/all-MiniLM-L6-v2"
_MAX_TOKENS = 256  # The default model was tuned for this length. The rest of a text is ignored.
_load_lock = threading.Lock()


def embedder(source: str) -> Callable[[Sequence[str]], Any]:
    """Return a function from texts to a matrix with a row per text. The first use may download."""
    with _load_lock:
        return _load(source)


@cache
def _load(source: str) -> Callable[[Sequence[str]], Any]:
    try:
        import huggingface_hub  # noqa: F401
        import numpy as np
        import onnxruntime  # type: ignore[import-untyped]
        from tokenizers import Tokenizer, Truncation
    except ModuleNotFoundError as error:
        raise missing_extra("embeddings", error) from None

    try:
        builder = Tokenizer.from_file(_locate(source, "tokenizer.json"))
        builder.truncation, builder.padding = Truncation(_MAX_TOKENS), None
        tokenizer = builder.compile()
        session = onnxruntime.InferenceSession(_locate(source, "onnx/model.onnx"))
    except Exception as error:  # these libraries' errors share no narrower base
        raise ModelError(
            f"cannot load the embedding model {source} ({str(error).strip().splitlines()[0]}): "
            "check the name and the connection, and that it has onnx/model.onnx and tokenizer.json"
        ) from None
    input_names = {node.name for node in session.get_inputs()}

    def embed(text: str) -> Any:
        tokens = tokenizer.encode(text.encode(errors="replace").decode())
        features = {
            "input_ids": tokens.ids,
            "attention_mask": tokens.attention_mask,
            "token_type_ids": tokens.type_ids,
        }
        inputs = {name: np.array([features[name]], dtype=np.int64) for name in input_names}
        mean = session.run(None, inputs)[0][0].mean(axis=0)
        return mean / np.linalg.norm(mean)

    return lambda texts: np.stack([embed(text) for text in texts])


def _locate(source: str, name: str) -> str:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    if Path(source).is_dir():
        return str(Path(source, name))
    cached = try_to_load_from_cache(source, name)
    return cached if isinstance(cached, str) else hf_hub_download(source, name)
