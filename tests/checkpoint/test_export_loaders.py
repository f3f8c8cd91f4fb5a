"""Hugging Face's own loaders read what `decentjax export` writes."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import decentjax as dj
from decentjax.cli import main


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "is_tied"), [("float32", False), ("bfloat16", True)])
def test_a_partly_frozen_llama_comes_out_under_its_own_names(tmp_path, dtype, is_tied):
    libraries = ("torch", "transformers", "accelerate", "huggingface_hub")
    torch, transformers, accelerate, huggingface_hub = map(pytest.importorskip, libraries)
    sizes = {"vocab_size": 16, "hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(num_attention_heads=2, tie_word_embeddings=is_tied, **sizes)

    def new_model():
        return transformers.LlamaForCausalLM(config).to(getattr(torch, dtype))

    def assert_same(actual):
        torch.testing.assert_close(dict(actual), expected, rtol=0, atol=0)

    expected = {name: x.detach() for name, x in new_model().named_parameters()}
    params = {name: np.asarray(x.float()).astype(jnp.dtype(dtype)) for name, x in expected.items()}
    trainable = {name: "self_attn" in name for name in params}
    trainer = dj.Trainer(lambda _, x: x, optax.sgd(0.1), workers=2, trainable=trainable)
    dj.Checkpoints(tmp_path / "run", trainer.workers).save(1, trainer.init(params))
    config.save_pretrained(folder := tmp_path / "model")
    file = str(folder / "model.safetensors")
    assert main(["export", str(tmp_path / "run"), file]) == 0

    assert_same(huggingface_hub.load_state_dict_from_file(file))
    assert_same(accelerate.utils.load_state_dict(file))
    accelerate.load_checkpoint_in_model(model := new_model(), file)
    assert_same(model.named_parameters())
    loaded, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype="auto", output_loading_info=True
    )
    assert_same(loaded.named_parameters())
    assert not any(report.values())
