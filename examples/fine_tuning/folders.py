"""Read a Hugging Face model, and write a folder that `transformers` or PEFT loads."""

import dataclasses
import json
import shutil
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
import safetensors
import safetensors.numpy
import transformers
from huggingface_hub import snapshot_download

from fine_tuning import llama

_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"


@dataclasses.dataclass(frozen=True)
class Pretrained:
    #: Its name on Hugging Face, or its absolute path.
    name: str
    #: Has all its files but the weights, which `read_weights` downloads.
    folder: Path
    config: Any
    tokenizer: Any


def open_model(source):
    """The configuration and the tokenizer in a folder, or under a name on Hugging Face."""
    if Path(source).is_dir():
        name = str(folder := Path(source).resolve())
    else:
        name, folder = source, _download(source, ["*.json", "*.jinja", "*.txt", "*.model"])
    model_type = _read_json(folder / "config.json").get("model_type")
    try:
        if model_type not in llama.MODEL_TYPES:
            choices = ", ".join(llama.MODEL_TYPES)
            raise ValueError(f"model_type={model_type!r} is not implemented, only {choices}.")
        config = transformers.AutoConfig.from_pretrained(folder)
        llama.require_implemented(config)
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        # Without its files, `transformers` may make a tokenizer that has only special tokens.
        if len(tokenizer) <= len(tokenizer.added_tokens_decoder):
            raise ValueError("It has no tokenizer.json.")
    except ValueError as error:
        raise ValueError(f"Can't use {source}: {error}") from error
    return Pretrained(name, folder, config, tokenizer)


def read_weights(model, dtype=None):
    """NumPy arrays by name, in `dtype` or else as they are stored."""
    folder, files = model.folder, [_WEIGHTS]
    if (folder / _INDEX).exists():
        files = sorted(set(_read_json(folder / _INDEX)["weight_map"].values()))
    if not Path(model.name).is_dir():
        _download(model.name, files, revision=folder.name)
    weights = {}
    for file in files:
        try:
            weights |= safetensors.numpy.load_file(folder / file)
        except (OSError, safetensors.SafetensorError) as error:
            raise ValueError(f"Can't read {folder / file}: {error}") from error
    weights = _checked(model, weights)
    return {name: x.astype(jnp.dtype(dtype or x.dtype), copy=False) for name, x in weights.items()}


def write(model, params, out):
    """Write the adapters for PEFT if `params` has any, and otherwise the whole model."""
    out.mkdir(parents=True, exist_ok=True)
    model.tokenizer.save_pretrained(out)
    if adapters := {name: x for name, x in params.items() if name.startswith(llama.ADAPTER)}:
        rank = next(len(x) for name, x in adapters.items() if name.endswith("lora_A.weight"))
        config = {
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": model.name,
            "target_modules": sorted({name.split(".")[-3] for name in adapters}),
            "r": rank,
            "lora_alpha": rank,
        }
        _write_tensors(adapters, out / "adapter_model.safetensors")
        (out / "adapter_config.json").write_text(json.dumps(config, indent=2))
        return
    config = _read_json(model.folder / "config.json")
    # Before version 5, `transformers` called it `torch_dtype`.
    config |= dict.fromkeys(["dtype", "torch_dtype"], params[llama.EMBEDDING].dtype.name)
    _write_tensors(params, out / _WEIGHTS)
    (out / "config.json").write_text(json.dumps(config, indent=2))
    if (generation := model.folder / "generation_config.json").exists():
        shutil.copyfile(generation, out / generation.name)


def _download(name, patterns, revision=None):
    try:
        options = {"allow_patterns": patterns, "ignore_patterns": "*/*", "revision": revision}
        return Path(snapshot_download(name, **options))
    except (OSError, ValueError) as error:
        raise ValueError(f"{name} is not a folder, and downloading it failed: {error}") from error


def _checked(model, weights):
    """The weights that the architecture has. It must have all of them, and no others."""
    # Some files also store what follows from the configuration or from another weight.
    weights = {name: x for name, x in weights.items() if not name.endswith("rotary_emb.inv_freq")}
    head, embedding = weights.get(llama.HEAD), weights.get(llama.EMBEDDING)
    if model.config.tie_word_embeddings and np.array_equal(head, embedding):
        weights.pop(llama.HEAD, None)
    expected = llama.shapes(model.config)
    for name in sorted(expected.keys() | weights.keys()):
        found = weights[name].shape if name in weights else None
        if found != expected.get(name):
            raise ValueError(
                f"The weights of {model.name} don't fit its config.json: {name} should be "
                f"{expected.get(name, 'absent')}, but is {found or 'absent'}."
            )
    return weights


def _read_json(path):
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"Can't read {path}: {error}") from error


def _write_tensors(tensors, path):
    """Replace the file in one step, so that a kill never leaves half a model."""
    partial = path.with_suffix(".partial")
    arrays = {name: np.ascontiguousarray(x) for name, x in tensors.items()}
    safetensors.numpy.save_file(arrays, partial, metadata={"format": "pt"})
    partial.replace(path)
