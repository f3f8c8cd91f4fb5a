"""Keep a loader's state in a manifest."""

import base64
import sys
from typing import Any

import numpy as np


def to_json(value: Any) -> Any:
    """Unlike a pickle, this runs no code when it is read."""
    if isinstance(value, np.generic):
        return to_json(value.item())
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, list):
        return [to_json(item) for item in value]
    if type(value) is tuple:
        return {"tuple": to_json(list(value))}
    if isinstance(value, dict):
        return {"dict": [to_json(list(pair)) for pair in value.items()]}
    if isinstance(value, bytes):
        return {"bytes": base64.b64encode(value).decode()}
    if hasattr(value, "__array__") and (array := np.asarray(value)).dtype.kind in "biuf":
        is_torch = "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)
        parts = [array.tobytes(), array.dtype.str, list(array.shape)]
        return {"tensor" if is_torch else "array": to_json(parts)}
    raise TypeError(f"it holds a {type(value).__name__}")


def from_json(value: Any) -> Any:
    if isinstance(value, list):
        return [from_json(item) for item in value]
    if not isinstance(value, dict):
        return value
    ((kind, content),) = value.items()
    if kind == "bytes":
        return base64.b64decode(content)
    parts = from_json(content)
    if kind in ("tuple", "dict"):
        return tuple(parts) if kind == "tuple" else dict(parts)
    array = np.frombuffer(parts[0], parts[1]).reshape(parts[2]).copy()
    return sys.modules["torch"].from_numpy(array) if kind == "tensor" else array
