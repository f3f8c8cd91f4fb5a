"""The Llama, Qwen2 and Qwen3 architectures, with optional LoRA adapters.

The parameters are one flat dict. It has the names and layouts of `transformers` for the model's
weights and those of PEFT for the adapters, so nothing is converted on loading or saving.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax

MODEL_TYPES = ("llama", "qwen2", "qwen3")
#: The linear layers of a block. Each can have an adapter.
PROJECTIONS = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
#: PEFT puts this before the name of each adapted layer.
ADAPTER = "base_model.model."


def require_implemented(config):
    """Refuse a `transformers` configuration under which `logits` would compute another model."""
    rope = config.rope_parameters
    settings = {
        "hidden_act": ([config.hidden_act], ["silu"]),
        "attention_dropout": ([config.attention_dropout], [0]),
        "layer_types": (getattr(config, "layer_types", None) or [], ["full_attention"]),
        "sliding_window": ([getattr(config, "sliding_window", None)], [None]),
        "rope_type": ([rope["rope_type"]], ["default", "llama3"]),
        "partial_rotary_factor": ([rope.get("partial_rotary_factor", 1)], [1]),
        "quantization_config": ([getattr(config, "quantization_config", None)], [None]),
    }
    for name, (values, implemented) in settings.items():
        for value in values:
            if value not in implemented:
                choices = " or ".join(map(repr, implemented))
                raise ValueError(f"{name}={value!r} is not implemented, only {choices}.")


def shapes(config):
    """The shape of each of the model's weights, by name."""
    width, inner, head = config.hidden_size, config.intermediate_size, _head_size(config)
    queries, keys = config.num_attention_heads * head, config.num_key_value_heads * head
    attention_bias = getattr(config, "attention_bias", False)
    qkv_bias = attention_bias or config.model_type == "qwen2"
    mlp_bias = getattr(config, "mlp_bias", False)
    block = {"input_layernorm.weight": (width,), "post_attention_layernorm.weight": (width,)}
    if config.model_type == "qwen3":
        block |= {"self_attn.q_norm.weight": (head,), "self_attn.k_norm.weight": (head,)}
    for name, outputs, inputs, has_bias in [
        ("self_attn.q_proj", queries, width, qkv_bias),
        ("self_attn.k_proj", keys, width, qkv_bias),
        ("self_attn.v_proj", keys, width, qkv_bias),
        ("self_attn.o_proj", width, queries, attention_bias),
        ("mlp.gate_proj", inner, width, mlp_bias),
        ("mlp.up_proj", inner, width, mlp_bias),
        ("mlp.down_proj", width, inner, mlp_bias),
    ]:
        block[f"{name}.weight"] = (outputs, inputs)
        if has_bias:
            block[f"{name}.bias"] = (outputs,)
    result = {EMBEDDING: (config.vocab_size, width), "model.norm.weight": (width,)}
    if not config.tie_word_embeddings:
        result[HEAD] = result[EMBEDDING]
    for layer in range(config.num_hidden_layers):
        result |= {f"model.layers.{layer}.{name}": shape for name, shape in block.items()}
    return result


def new_adapters(config, rank, targets):
    """Adapters that don't change the model yet, drawn as PEFT draws them. Their scale is 1."""
    rng, adapters = np.random.default_rng(0), {}
    for name, shape in shapes(config).items():
        layer = name.removesuffix(".weight")
        if layer.endswith(tuple(targets)):
            outputs, inputs = shape
            down = rng.uniform(-1, 1, (rank, inputs)) / np.sqrt(inputs)
            adapters[f"{ADAPTER}{layer}.lora_A.weight"] = down.astype(np.float32)
            adapters[f"{ADAPTER}{layer}.lora_B.weight"] = np.zeros((outputs, rank), np.float32)
    return adapters


def logits(config, params, tokens, positions, documents):
    """The next token's logits, in float32, for rows of packed documents.

    `positions` count from each document's start, and `documents` numbers the documents of a row.
    A token attends only to its own document.
    """
    visible = jnp.tril(documents[:, None, :, None] == documents[:, None, None, :])
    angles = positions[:, :, None, None] * _frequencies(config)
    rotation = jnp.cos(angles), jnp.sin(angles)
    # The backward pass computes each block again, so only the blocks' inputs stay in memory.
    block = jax.jit(jax.checkpoint(functools.partial(_block, config)))
    x = jnp.asarray(params[EMBEDDING])[tokens]
    for layer in range(config.num_hidden_layers):
        prefix = f"model.layers.{layer}."
        own = _under(params, prefix) | _under(params, ADAPTER + prefix)
        x = block(own, x, rotation, visible)
    x = _rms_norm(config, x, params["model.norm.weight"])
    head = params[EMBEDDING if config.tie_word_embeddings else HEAD]
    return jnp.einsum("rti,vi->rtv", x, head, preferred_element_type=jnp.float32)


def token_losses(config, params, batch):
    """The cross-entropy of each target in a batch of `data.packed`."""
    scores = logits(config, params, batch["tokens"], batch["positions"], batch["documents"])
    return optax.softmax_cross_entropy_with_integer_labels(scores, batch["targets"])


def _block(config, params, x, rotation, visible):
    normed = _rms_norm(config, x, params["input_layernorm.weight"])
    x += _attention(config, _under(params, "self_attn."), normed, rotation, visible)
    normed = _rms_norm(config, x, params["post_attention_layernorm.weight"])
    gate, up = (_linear(params, f"mlp.{name}_proj", normed) for name in ("gate", "up"))
    return x + _linear(params, "mlp.down_proj", jax.nn.silu(gate) * up)


def _attention(config, params, x, rotation, visible):
    heads = (*x.shape[:2], -1, _head_size(config))
    q, k, v = (_linear(params, f"{name}_proj", x).reshape(heads) for name in "qkv")
    if config.model_type == "qwen3":
        q = _rms_norm(config, q, params["q_norm.weight"])
        k = _rms_norm(config, k, params["k_norm.weight"])
    mixed = jax.nn.dot_product_attention(
        _rotate(q, *rotation), _rotate(k, *rotation), v, mask=visible
    )
    return _linear(params, "o_proj", mixed.reshape(*x.shape[:2], -1))


def _linear(params, name, x):
    y = jnp.einsum("rti,oi->rto", x, params[f"{name}.weight"])
    if f"{name}.bias" in params:
        y += params[f"{name}.bias"]
    if f"{name}.lora_A.weight" in params:
        y += x @ params[f"{name}.lora_A.weight"].T @ params[f"{name}.lora_B.weight"].T
    return y.astype(x.dtype)


def _rms_norm(config, x, weight):
    wide = x.astype(jnp.float32)
    wide *= jax.lax.rsqrt(jnp.mean(wide**2, axis=-1, keepdims=True) + config.rms_norm_eps)
    return (wide * weight).astype(x.dtype)


def _rotate(x, cos, sin):
    first, second = jnp.split(x, 2, axis=-1)
    turned = jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)
    return turned.astype(x.dtype)


def _frequencies(config):
    """The rotary embedding's angle per position, for each pair of a head's entries."""
    rope, size = config.rope_parameters, _head_size(config)
    frequencies = float(rope["rope_theta"]) ** -(np.arange(0, size, 2) / size)
    if rope["rope_type"] == "llama3":
        # Llama 3 slows the long waves by `factor`, keeps the short ones, and blends in between.
        turns = rope["original_max_position_embeddings"] * frequencies / (2 * np.pi)
        low, high = rope["low_freq_factor"], rope["high_freq_factor"]
        kept = np.clip((turns - low) / (high - low), 0, 1)
        frequencies *= kept + (1 - kept) / rope["factor"]
    return frequencies.astype(np.float32)


def _head_size(config):
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def _under(params, prefix):
    return {name.removeprefix(prefix): x for name, x in params.items() if name.startswith(prefix)}
