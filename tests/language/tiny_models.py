"""Tiny Hugging Face models with random weights, and a tokenizer with a token for each byte."""

import json

import pytest
import tokenizers
import transformers

#: The chat format of SmolLM2 and Qwen2.
CHATML = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
SIZES = {"vocab_size": 264, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 256}


def tokenizer(template=CHATML):
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    bytewise = tokenizers.Tokenizer(
        tokenizers.models.BPE({x: i for i, x in enumerate(alphabet)}, [])
    )
    bytewise.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    bytewise.decoder = tokenizers.decoders.ByteLevel()
    bytewise.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=bytewise, eos_token="<|im_end|>", chat_template=template
    )


def save(folder, model_type="llama", dtype="float32", **settings):
    """Have `transformers` write a model, in several shards."""
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **SIZES | settings)
    model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():  # Biases start at 0 and norms at 1, which would hide a mistake in them.
        for weight in model.parameters():
            weight += 0.15 * torch.randn_like(weight)
    model.to(getattr(torch, dtype)).save_pretrained(folder, max_shard_size="30KB")
    tokenizer().save_pretrained(folder)
    return folder


def save_all_but_weights(folder, **settings):
    """This needs no PyTorch."""
    tokenizer().save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps({"model_type": "llama"} | SIZES | settings))


def chat(*turns):
    roles = ("user", "assistant")
    return {"messages": [{"role": roles[i % 2], "content": x} for i, x in enumerate(turns)]}


def save_sums(path):
    chats = [chat(f"{a}+{b}?", f"It is {a + b}.") for a in range(12) for b in range(12)]
    path.write_text("".join(json.dumps(record) + "\n" for record in chats))
    return path
