"""The example's architecture against `transformers`, and the models that it refuses."""

import functools
import json

import jax
import numpy as np
import pytest
import safetensors.numpy
import transformers
from fine_tuning import data, folders, llama, reading

from tests.language import tiny_models

LLAMA_3 = {"rope_type": "llama3", "rope_theta": 1000.0, "factor": 8.0}
LLAMA_3 |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}


def largest_error_in_logits(source, texts, context):
    """Ours sees the texts packed in one row, and `transformers` sees each alone."""
    torch = pytest.importorskip("torch")
    model = folders.open_model(str(source))
    documents = [reading.Document(np.int32(model.tokenizer.encode(text))) for text in texts]
    (batch,) = data.packed(data.examples(documents, context), context, batch_size=1)
    assert batch["documents"].max() == len(texts)
    logits = jax.jit(functools.partial(llama.logits, model.config))
    layout = batch["tokens"], batch["positions"], batch["documents"]
    ours = np.asarray(logits(folders.read_weights(model, "float32"), *layout))

    reference = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    with torch.no_grad():
        theirs = [reference(torch.tensor(x.tokens[None, :-1])).logits[0].numpy() for x in documents]
    return np.abs(ours[batch["documents"] > 0] - np.concatenate(theirs)).max()


@pytest.mark.slow
def test_smollm2_has_the_logits_of_transformers():
    texts = ["Workers that talk less finish sooner.", "def mean(x):\n    return sum(x) / len(x)"]
    error = largest_error_in_logits("HuggingFaceTB/SmolLM2-135M-Instruct", texts, context=32)
    print(f"The largest error is {error:.1e}.")
    assert error < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("qwen2", {"tie_word_embeddings": True}),
        ("qwen3", {"head_dim": 16}),
        ("llama", {"rope_parameters": LLAMA_3, "attention_bias": True, "mlp_bias": True}),
    ],
)
def test_a_tiny_sharded_model_has_the_logits_of_transformers(tmp_path, model_type, settings):
    tiny_models.save(tmp_path, model_type, **settings)
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    texts = ["The first of two documents, and the longer one.", "The second."]
    assert largest_error_in_logits(tmp_path, texts, context=64) < 1e-3


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model_type": "gpt2"}, "model_type='gpt2'"),
        ({"hidden_act": "gelu"}, "hidden_act='gelu'"),
        ({"attention_dropout": 0.1}, "attention_dropout=0.1"),
        ({"rope_scaling": {"type": "linear", "factor": 2.0}}, "rope_type='linear'"),
        ({"rope_scaling": {"rope_type": "yarn", "factor": 2.0}}, "rope_type='yarn'"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor=0.5"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config="),
        ({"model_type": "qwen2", "use_sliding_window": True, "max_window_layers": 1}, "sliding"),
    ],
)
def test_a_configuration_that_is_not_implemented_is_refused(tmp_path, settings, message):
    tiny_models.save_all_but_weights(tmp_path, **settings)
    with pytest.raises(ValueError, match=f"{message}.* is not implemented"):
        folders.open_model(tmp_path)


@pytest.mark.parametrize("model_type", ["llama", "qwen2"])
def test_a_folder_without_a_tokenizer_is_refused(tmp_path, model_type):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    with pytest.raises(ValueError, match=r"Can't use .*tokenizer"):
        folders.open_model(tmp_path)


def test_the_weights_must_be_those_of_the_configuration(tmp_path):
    # Qwen2's files name a window that they don't use.
    unused = {"sliding_window": 16, "use_sliding_window": False}
    tiny_models.save_all_but_weights(
        tmp_path, model_type="qwen2", tie_word_embeddings=True, **unused
    )
    model, path = folders.open_model(tmp_path), tmp_path / "model.safetensors"
    right = {name: np.ones(shape, "bfloat16") for name, shape in llama.shapes(model.config).items()}

    def read(weights):
        safetensors.numpy.save_file(weights, path)
        return folders.read_weights(model)

    found = read(right | {llama.HEAD: right[llama.EMBEDDING]})
    assert found.keys() == right.keys() and found[llama.EMBEDDING].dtype == "bfloat16"
    with pytest.raises(ValueError, match=r"lm_head.weight should be absent, but is \(264, 32\)"):
        read(right | {llama.HEAD: 2 * right[llama.EMBEDDING]})
    with pytest.raises(ValueError, match=r"model.norm.weight should be \(32,\), but is absent"):
        read({name: x for name, x in right.items() if name != "model.norm.weight"})
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(ValueError, match=r"Can't read .*model\.safetensors"):
        folders.read_weights(model)
