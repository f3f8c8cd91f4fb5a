"""Write a saved model as a safetensors file, a leaf at a time.

The `safetensors` package would need the whole model in memory. The format is described at
https://github.com/huggingface/safetensors#format.
"""

import json
import math
import os
from pathlib import Path
from typing import Any

from decentjax._saved._sources import Source, read_source

_DTYPES = {
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
    "bool": "BOOL",
    "bfloat16": "BF16",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    "complex64": "C64",
}


def export(directory: str, file: str, step: int | None, part: str | None) -> tuple[int, int]:
    """Returns the step and the number of tensors. `file` changes only if all goes well."""
    target, folder = (Path(path).expanduser().resolve() for path in (file, directory))
    if "://" in file or target.is_dir() or not target.parent.is_dir():
        raise ValueError(f"Can't write {file}: name a file in a folder that exists.")
    if folder in target.parents:
        raise ValueError(f"Can't write {file}: checkpoints need their folder to themselves.")
    unfinished = target.with_name(f".decentjax-export-{os.getpid()}")

    def write(source: Source) -> tuple[int, int]:
        named = list(source.leaves(part, True).items())
        if part == "params":  # Such as batch statistics, without which a model can't predict.
            state = source.leaves("model_state", False)
            named += [(("model_state", *path), leaf) for path, leaf in state.items()]
        # The widest first, so that each tensor is aligned.
        named.sort(key=lambda pair: -pair[1].dtype.itemsize)
        # Hugging Face's loaders insist on a format that they know. The bytes are the same in all.
        header: dict[str, Any] = {"__metadata__": {"format": "pt", "step": str(source.step)}}
        end = 0
        for path, leaf in named:
            name, shape, dtype = ".".join(path) or part or "params", leaf.shape, leaf.dtype.name
            if name in header:
                raise ValueError(f"Two things in the file would be named {name!r}. Use dj.load.")
            if dtype not in _DTYPES:
                raise ValueError(f"{name} is {dtype}, which safetensors lacks. Use dj.load.")
            start, end = end, end + math.prod(shape) * leaf.dtype.itemsize
            header[name] = {"dtype": _DTYPES[dtype], "shape": shape, "data_offsets": [start, end]}
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)
        with unfinished.open("wb") as out:
            out.write(len(text).to_bytes(8, "little") + text)
            for _, leaf in named:
                out.write(leaf.read().tobytes())
        unfinished.replace(target)
        return source.step, len(named)

    try:
        return read_source(directory, step, write)
    finally:
        unfinished.unlink(missing_ok=True)
