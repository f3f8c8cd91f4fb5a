"""Cut documents into examples, hold some out, and pack the rest into batches with Grain."""

import zlib

import grain
import numpy as np

_FEATURES = ("tokens", "targets", "weights")
#: One example in so many is held out.
_HELD_OUT_ONE_IN = 20
#: The rows that are filled side by side. More leave less padding.
_OPEN_ROWS = 32


def examples(documents, context):
    """Dicts of at most `context` tokens, the target after each, and its weight in the loss.

    A long text goes on in further examples. A long chat is cut off, because the rest would lack
    its question.
    """
    result = []
    for tokens, is_answer in documents:
        weights = np.ones(len(tokens), bool) if is_answer is None else is_answer
        for start in range(0, len(tokens) - 1, context) if is_answer is None else [0]:
            piece, counted = (x[start : start + context + 1] for x in (tokens, weights))
            if counted[1:].any():
                result.append({"tokens": piece[:-1], "targets": piece[1:], "weights": counted[1:]})
    return result


def split(examples, most_held_out):
    """The examples to train on, and those held out.

    An example's tokens decide where it goes. So machines with the same data hold out the same
    examples, whatever their order, and no copy of a held-out example is trained on.
    """
    keys = [zlib.crc32(x["targets"], zlib.crc32(x["tokens"])) for x in examples]
    distinct = dict(zip(keys, examples, strict=True))
    if len(distinct) < 2:
        raise ValueError(
            "Training needs two different examples, one of them to hold out, and the data gives "
            f"{len(distinct)}. Add data, or change --context."
        )
    chosen = sorted(distinct)[: min(max(len(distinct) // _HELD_OUT_ONE_IN, 1), most_held_out)]
    training = [x for key, x in zip(keys, examples, strict=True) if key > chosen[-1]]
    return training, [distinct[key] for key in chosen]


def packed(examples, context, batch_size, seed=None):
    """Batches of rows that hold several examples each. With a seed, shuffled and endless."""
    source = grain.MapDataset.source(examples)
    if seed is not None:
        source = source.shuffle(seed).repeat()
    rows = grain.experimental.FirstFitPackIterDataset(
        # The examples are in memory, so threads that read ahead would gain nothing.
        source.to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)),
        length_struct=dict.fromkeys(_FEATURES, context),
        num_packing_bins=_OPEN_ROWS,
        shuffle_bins=seed is not None,
        seed=seed or 0,
    )
    return rows.map(_renamed).batch(batch_size)


def _renamed(row):
    layout = {"positions": row["tokens_positions"], "documents": row["tokens_segment_ids"]}
    return {name: row[name] for name in _FEATURES} | layout
