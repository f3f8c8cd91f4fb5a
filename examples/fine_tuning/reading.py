"""Read text, or JSON Lines of text or chats, and tokenize it."""

import json
from pathlib import Path
from typing import NamedTuple

import jinja2
import numpy as np

_JSON_LINES = (".jsonl", ".ndjson", ".json")
_ROLES = ("system", "developer", "user", "assistant", "tool")
_EXPECTED = 'Each line must be one JSON object, with a "text" or a list of "messages".'


class Document(NamedTuple):
    tokens: np.ndarray
    #: For a chat, True for the tokens of the assistant's answers. For a text, None.
    is_answer: np.ndarray | None = None


def read(path, tokenizer):
    """The documents in a file, or in all the visible files under a folder."""
    path, documents = Path(path), []
    for file in _files(path):
        for place, record in _records(file):
            try:
                documents += _documents(record, tokenizer)
            except (ValueError, TypeError, jinja2.TemplateError) as error:
                raise ValueError(f"{place}: {error}") from error
    if not documents:
        raise ValueError(f"{path} has no text.")
    return documents


def _files(path):
    if not path.is_dir():
        return [path]
    visible = sorted(entry for entry in path.iterdir() if not entry.name.startswith("."))
    return [file for entry in visible for file in _files(entry)]


def _records(file):
    """Each record of a file, and its place for messages. A text file is one record."""
    try:
        text = file.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{file}, line {line}: This is not UTF-8. Save it as UTF-8.") from error
    if "\0" in text:
        raise ValueError(f"{file} has null bytes, so it is binary or UTF-16. Save it as UTF-8.")
    if file.suffix.lower() not in _JSON_LINES:
        yield file, {"text": text.lstrip("\n").rstrip()}
        return
    # `splitlines` would also split at characters that a JSON string may hold, such as U+2028.
    for number, line in enumerate(text.split("\n"), start=1):
        if line.strip():
            place = f"{file}, line {number}"
            try:
                yield place, json.loads(line)
            except json.JSONDecodeError as error:
                problem = f"{error.msg} (column {error.colno})"
                raise ValueError(f"{place}: {problem}. {_EXPECTED}") from error


def _documents(record, tokenizer):
    fields = record if isinstance(record, dict) else {}
    if isinstance(fields.get("messages"), list):
        return _chat(fields["messages"], fields.get("tools"), tokenizer)
    if fields.get("messages") is not None or not isinstance(fields.get("text"), str):
        raise ValueError(_EXPECTED)
    if not fields["text"].strip():
        return []
    tokens, end = _encode(fields["text"], tokenizer)["input_ids"], tokenizer.eos_token_id
    if end not in (None, tokens[-1]):
        tokens.append(end)
    return [Document(np.array(tokens, np.int32))]


def _chat(messages, tools, tokenizer):
    """An answer is what the chat template adds to the prompt that asks for it.

    Most chats are one document. Some templates, such as Qwen3's, write an answer differently once
    another follows. Each answer then gets a document of its own, as it would be generated.
    """
    if not tokenizer.chat_template:
        raise ValueError('The model has no chat template. Use an instruct model, or give "text".')
    for number, message in enumerate(messages, start=1):
        if not isinstance(message, dict) or message.get("role") not in _ROLES:
            raise ValueError(f'Message {number} needs a "role", one of {", ".join(_ROLES)}.')
        if not isinstance(message.get("content"), str) and not message.get("tool_calls"):
            raise ValueError(f'Message {number} needs a string as its "content".')

    def render(count, **options):
        return tokenizer.apply_chat_template(messages[:count], tools, tokenize=False, **options)

    documents, text, spans = [], "", []
    for index in range(1, len(messages)):
        if messages[index]["role"] != "assistant":
            continue
        # Generation stops at the end-of-turn token, so the newline after it is not learned.
        prompt, answered = render(index, add_generation_prompt=True), render(index + 1).rstrip()
        if not answered.startswith(prompt):
            raise ValueError(
                f"The chat template doesn't write message {index + 1} as a continuation of its "
                "prompt, so the answer can't be told from the rest."
            )
        if not answered.startswith(text):
            documents.append(_tokenized(text, spans, tokenizer))
            spans = []
        text, spans = answered, [*spans, (len(prompt), len(answered))]
    if not spans:
        raise ValueError("The chat has no answer of the assistant to learn from.")
    return [*documents, _tokenized(text, spans, tokenizer)]


def _tokenized(text, spans, tokenizer):
    """`spans` are the answers' ranges of characters. The template has put in the special tokens."""
    encoded = _encode(text, tokenizer, add_special_tokens=False, return_offsets_mapping=True)
    starts, ends = np.array(encoded["offset_mapping"]).T
    is_answer = np.any([(ends > start) & (starts < end) for start, end in spans], axis=0)
    return Document(np.array(encoded["input_ids"], np.int32), is_answer)


def _encode(text, tokenizer, **options):
    # JSON can hold half of a surrogate pair. This raises a clearer error than the tokenizer does.
    text.encode()
    return tokenizer(text, verbose=False, **options)
