"""Converts a Llama model from safetensors to Q8_0 GGUF, one tensor at a time and without torch.

It covers plain Llama weights with a SmolLM-style tokenizer. Anything else is refused, because a
wrongly converted model still loads and then writes nonsense.
"""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

_DTYPES = {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}
_Q8_0 = gguf.GGMLQuantizationType.Q8_0
_BLOCK, _BLOCK_BYTES = gguf.GGML_QUANT_SIZES[_Q8_0]


class UnsupportedModel(Exception):
    """This module cannot convert the model."""


@dataclass(frozen=True, slots=True)
class _Tensor:
    name: str
    shape: tuple[int, ...]
    dtype: str
    path: Path
    offset: int

    @property
    def quantized(self) -> bool:
        return len(self.shape) == 2 and self.shape[1] % _BLOCK == 0

    @property
    def converted_size(self) -> int:
        count = math.prod(self.shape)
        return count // _BLOCK * _BLOCK_BYTES if self.quantized else count * 4

    def read(self) -> NDArray[np.float32]:
        count = math.prod(self.shape)
        data = np.fromfile(self.path, _DTYPES[self.dtype], count, offset=self.offset)
        if len(data) != count:
            raise OSError(f"{self.path} is cut short: delete it to download it again")
        if self.dtype == "BF16":  # numpy has no bfloat16, which is the top half of a float32.
            data = (data.astype(np.uint32) << 16).view(np.float32)
        return data.astype(np.float32, copy=False).reshape(self.shape)


def check(folder: Path) -> None:
    _add_metadata(gguf.GGUFWriter(None, "llama"), folder)


def size(shards: list[Path]) -> int:
    """Return the size of these weights after conversion, in bytes."""
    return sum(tensor.converted_size for tensor in _read_headers(shards))


def convert(folder: Path, shards: list[Path], target: Path) -> None:
    """Write `target` atomically. Only one caller at a time may write a given target."""
    partial = target.with_suffix(".partial")
    writer = gguf.GGUFWriter(partial, "llama")
    try:
        config = _add_metadata(writer, folder)
        tensors = _read_headers(shards)
        names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
        for tensor in tensors:
            if (name := names.get_name(tensor.name, try_suffixes=(".weight",))) is None:
                raise UnsupportedModel(f"it has the unknown tensor {tensor.name}")
            kind = _Q8_0 if tensor.quantized else None
            writer.add_tensor_info(
                name, tensor.shape, np.dtype(np.float32), tensor.converted_size, kind
            )
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        with tqdm(total=size(shards), unit="B", unit_scale=True, disable=None) as bar:
            for tensor in tensors:
                writer.write_tensor_data(_convert_tensor(tensor, config))
                bar.update(tensor.converted_size)
        writer.close()
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)
        writer.close()


def _convert_tensor(tensor: _Tensor, config: dict[str, Any]) -> NDArray[Any]:
    data = tensor.read()
    if tensor.name.endswith(("q_proj.weight", "k_proj.weight")):
        # Reorder each head's rows from two halves into the pairs that llama.cpp rotates.
        half = config["hidden_size"] // config["num_attention_heads"] // 2
        data = data.reshape(-1, 2, half, data.shape[1]).swapaxes(1, 2).reshape(data.shape)
    return gguf.quantize(data, _Q8_0) if tensor.quantized else data


def _read_headers(shards: list[Path]) -> list[_Tensor]:
    tensors = []
    for path in shards:
        with path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            try:
                header = json.loads(file.read(min(length, path.stat().st_size)))
            except ValueError:
                raise OSError(f"{path} is damaged: delete it to download it again") from None
        header.pop("__metadata__", None)
        for name, entry in header.items():
            if entry["dtype"] not in _DTYPES:
                raise UnsupportedModel(f"its weights are of type {entry['dtype']}")
            offset = 8 + length + entry["data_offsets"][0]
            tensors.append(_Tensor(name, tuple(entry["shape"]), entry["dtype"], path, offset))
    return tensors


def _add_metadata(writer: gguf.GGUFWriter, folder: Path) -> dict[str, Any]:
    config = _read_json(folder / "config.json")
    try:
        _add_architecture(writer, config)
        _add_tokenizer(writer, folder, config)
    except KeyError as error:
        raise UnsupportedModel(f"its description lacks {error}") from None
    return config


def _add_architecture(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    if config["model_type"] != "llama":
        raise UnsupportedModel(f"it is a {config['model_type']} model, and only llama ones convert")
    for option in ("rope_scaling", "rope_parameters", "attention_bias", "mlp_bias"):
        if config.get(option):
            raise UnsupportedModel(f"it uses {option}")
    heads: int = config["num_attention_heads"]
    head_size = config["hidden_size"] // heads
    for option, expected in (("head_dim", head_size), ("hidden_act", "silu")):
        if config.get(option) not in (None, expected):
            raise UnsupportedModel(f"its {option} is not {expected}")
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(config.get("num_key_value_heads", heads))
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_dimension_count(head_size)
    writer.add_rope_freq_base(config.get("rope_theta", 10000.0))


def _add_tokenizer(writer: gguf.GGUFWriter, folder: Path, config: dict[str, Any]) -> None:
    tokenizer = _read_json(folder / "tokenizer.json")
    steps = (tokenizer["pre_tokenizer"] or {}).get("pretokenizers", [])
    if [step["type"] for step in steps] != ["Digits", "ByteLevel"]:
        raise UnsupportedModel("its tokenizer is not of SmolLM's kind")
    if not isinstance(config["eos_token_id"], int):
        raise UnsupportedModel("it does not have exactly one end token")

    added = tokenizer["added_tokens"]
    text = {index: token for token, index in tokenizer["model"]["vocab"].items()}
    text.update({token["id"]: token["content"] for token in added})
    special = {token["id"] for token in added if token["special"]}
    ids = range(config["vocab_size"])
    merges = tokenizer["model"]["merges"]

    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list([text.get(i, f"[PAD{i}]") for i in ids])
    writer.add_token_types(
        [gguf.TokenType.CONTROL if i in special else gguf.TokenType.NORMAL for i in ids]
    )
    writer.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in merges])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
    if (template_file := folder / "chat_template.jinja").exists():
        writer.add_chat_template(template_file.read_text(encoding="utf-8"))
    elif template := _read_json(folder / "tokenizer_config.json").get("chat_template"):
        writer.add_chat_template(template)
    else:
        raise UnsupportedModel("it has no chat template, so is not a chat model")


def _read_json(path: Path) -> dict[str, Any]:
    try:
        data: dict[str, Any] = json.loads(path.read_text(encoding="utf-8"))
    except (FileNotFoundError, ValueError):
        raise UnsupportedModel(f"it has no valid {path.name}") from None
    return data
