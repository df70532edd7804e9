"""Takes numpy's scalars and arrays apart and rebuilds them, exactly and without pickle.

numpy is no dependency. Its classes are known by name, and it is imported only to rebuild a value.
"""

import math
from importlib import import_module
from typing import Any

from clickpen.core.errors import Unstorable

_NAMES = {"ndarray", "bool", "bool_", "str_", "bytes_", "datetime64", "timedelta64"}
_NAMES |= {f"{sign}int{size}" for sign in ("", "u") for size in (8, 16, 32, 64, "c")}
_NAMES |= {"longlong", "ulonglong", "float16", "float32", "float64", "complex64", "complex128"}


def is_numpy(cls: type) -> bool:
    """Return True for the class of an array, or of a scalar that can be stored."""
    return cls.__module__ == "numpy" and cls.__name__ in _NAMES


def is_array(cls: type) -> bool:
    return cls.__module__ == "numpy" and cls.__name__ == "ndarray"


def numpy_class(name: str) -> type | None:
    return getattr(import_module("numpy"), name) if name in _NAMES else None


def scalar_json(value: Any) -> Any:
    match value.dtype.kind:
        case "m" | "M":
            return [value.astype("int64").item(), value.dtype.str]
        case "S":
            return value.decode("latin-1")
        case "c":
            return repr(value.item())
        case "f" if value == 0 or not math.isfinite(value):  # As a number, -0.0 would equal 0.0.
            return repr(value.item())
    return value.item()


def check_dtype(array: Any) -> None:
    if array.dtype.kind not in "biufcmMSUO":
        raise Unstorable(f"an array of dtype {array.dtype} cannot be stored: use its tolist()")


def array_fields(array: Any) -> dict[str, Any]:
    check_dtype(array)
    data = list(array.flat) if array.dtype.hasobject else array.tobytes()
    return {"dtype": array.dtype.str, "shape": list(array.shape), "data": data}


def build_numpy(cls: Any, contents: Any) -> Any:
    numpy = import_module("numpy")
    if is_array(cls):
        data, dtype = contents["data"], contents["dtype"]
        read = numpy.fromiter if isinstance(data, list) else numpy.frombuffer
        return read(data, dtype).reshape(contents["shape"]).copy()
    if isinstance(contents, list):
        return numpy.int64(contents[0]).astype(contents[1])
    return cls(contents.encode("latin-1") if issubclass(cls, bytes) else contents)
