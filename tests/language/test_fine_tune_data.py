"""What the example reads, which tokens count in the loss, and how they are packed."""

import itertools
import json

import numpy as np
import pytest
from fine_tuning import data, reading

from tests.language import tiny_models
from tests.language.tiny_models import chat

TOKENIZER = tiny_models.tokenizer()
RECORDS = [chat("Hi", "Héllo", "And?", "Bye\u2028now"), {"text": "one\n\ntwo"}]


def lines(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


@pytest.fixture
def read(tmp_path):
    """For each document in a file, its text and the text that counts in the loss."""

    def read(content, name="data.jsonl", tokenizer=TOKENIZER):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return [
            (tokenizer.decode(tokens), None if mask is None else tokenizer.decode(tokens[mask]))
            for tokens, mask in reading.read(tmp_path / name, tokenizer)
        ]

    return read


def test_a_chat_follows_the_template_and_only_its_answers_count(read):
    whole = TOKENIZER.apply_chat_template(RECORDS[0]["messages"], tokenize=False)
    assert read(lines(RECORDS)) == [
        (whole.removesuffix("\n"), "Héllo<|im_end|>Bye\u2028now<|im_end|>"),
        ("one\n\ntwo<|im_end|>", None),
    ]


def test_a_template_that_rewrites_earlier_answers_gives_a_document_for_each(read):
    thinks_last = "('<think>' if loop.last and m.role == 'assistant' else '') + m.content"
    tokenizer = tiny_models.tokenizer(tiny_models.CHATML.replace("m.content", thinks_last))
    first, second = read(lines([chat("a", "b", "c", "d")]), tokenizer=tokenizer)
    assert (first[1], second[1]) == ("<think>b<|im_end|>", "<think>d<|im_end|>")
    assert "assistant\nb<|im_end|>" in second[0]


@pytest.mark.parametrize(
    "saved",
    [
        "\ufeff" + lines(RECORDS),
        lines(RECORDS).replace("\n", "\r\n"),
        "\n" + lines(RECORDS).replace("\n", "\n \n\n"),
        lines(RECORDS).rstrip(),
        lines({"id": 7, "text": None, "messages": None} | record for record in RECORDS),
        lines(RECORDS).replace('"role"', '"rating": 5, "role"'),
    ],
    ids=["byte-order mark", "CRLF", "blank lines", "no last newline", "extra keys", "in messages"],
)
def test_json_lines_as_people_save_them_give_the_same_tokens(read, saved):
    assert read(saved) == read(lines(RECORDS))


def test_text_as_people_save_it_gives_the_same_tokens(read):
    assert read("\ufeff\r\none\r\n\r\ntwo\r\n \r\n", "a.txt") == [("one\n\ntwo<|im_end|>", None)]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"text": "cut of', "Invalid control character|Unterminated string"),
        (b'{"text": "caf\xe9"}', "not UTF-8"),
        (b'{"text": "half an emoji \\ud83d"}', "surrogate"),
        (b'{"body": "x"}', 'a "text" or a list of "messages"'),
        (b'["text"]', "one JSON object"),
        (b'{"messages": [{"from": "human", "value": "x"}]}', 'Message 1 needs a "role"'),
        (b'{"messages": [{"role": "user", "content": 3}]}', "Message 1 needs a string"),
        (b'{"messages": [{"role": "user", "content": "x"}]}', "no answer"),
    ],
)
def test_a_line_that_can_not_be_read_is_named(read, line, message):
    with pytest.raises(ValueError, match=rf"data\.jsonl, line 3: .*({message})"):
        read(b'{"text": "fine"}\r\n\r\n' + line + b"\r\n")


@pytest.mark.parametrize(
    ("template", "message"),
    [(None, "no chat template"), (tiny_models.CHATML.replace("assistant", "bot"), "continuation")],
)
def test_a_chat_needs_a_template_that_shows_where_the_answer_starts(read, template, message):
    with pytest.raises(ValueError, match=f"line 1: .*{message}"):
        read(lines(RECORDS), tokenizer=tiny_models.tokenizer(template))


def test_every_visible_file_of_a_folder_is_read_or_named(tmp_path):
    (tmp_path / "inner").mkdir()
    (tmp_path / ".DS_Store").write_bytes(b"\xff")
    with pytest.raises(ValueError, match="has no text"):
        reading.read(tmp_path, TOKENIZER)
    (tmp_path / "a.txt").write_text("a")
    (tmp_path / "inner/b.JSONL").write_text(lines(RECORDS), encoding="utf-8")
    assert len(reading.read(tmp_path, TOKENIZER)) == 3
    for encoding in ("utf-16", "utf-16-le"):
        (tmp_path / "inner/c.txt").write_text("c", encoding=encoding)
        with pytest.raises(ValueError, match=r"c\.txt.*Save it as UTF-8"):
            reading.read(tmp_path, TOKENIZER)


def test_a_long_text_goes_on_and_a_long_chat_is_cut_off():
    tokens = np.arange(10, dtype=np.int32)
    pieces = data.examples([reading.Document(tokens)], context=4)
    assert [x["targets"].tolist() for x in pieces] == [[1, 2, 3, 4], [5, 6, 7, 8], [9]]
    assert [x["tokens"].tolist() for x in pieces] == [[0, 1, 2, 3], [4, 5, 6, 7], [8]]
    chats = [reading.Document(tokens, tokens >= start) for start in (3, 5)]
    (kept,) = data.examples(chats, context=4)
    assert kept["targets"][kept["weights"]].tolist() == [3, 4]


def numbered(count):
    """Examples of several lengths, each of which repeats its own number."""
    documents = [reading.Document(np.full(2 + i % 5, i, np.int32)) for i in range(count)]
    return data.examples(documents, context=8)


def numbers(examples):
    return [int(example["tokens"][0]) for example in examples]


def test_the_same_examples_are_held_out_in_any_order_and_no_copy_of_them_is_trained_on():
    training, held_out = data.split(2 * numbered(100), most_held_out=256)
    assert (len(training), len(held_out)) == (190, 5)
    assert not set(numbers(training)) & set(numbers(held_out))
    assert numbers(data.split(numbered(100)[::-1], 3)[1]) == numbers(held_out)[:3]
    with pytest.raises(ValueError, match="two different examples"):
        data.split(2 * numbered(1), 256)


def test_packing_keeps_each_token_once_and_gives_padding_no_weight():
    examples = numbered(100)
    batches = list(data.packed(examples, context=8, batch_size=4))
    rows = {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}
    assert (rows["weights"] == (rows["documents"] > 0)).all() and rows["weights"].mean() > 0.8
    counts = np.bincount(rows["targets"][rows["weights"]])
    assert counts.tolist() == [len(example["targets"]) for example in examples]


def test_the_seed_sets_the_order_of_endless_batches():
    def start(seed):
        batches = data.packed(numbered(20), context=8, batch_size=4, seed=seed)
        return [batch["tokens"].tolist() for batch in itertools.islice(batches, 10)]

    assert len(start(1)) == 10 and start(1) == start(1) != start(2)
