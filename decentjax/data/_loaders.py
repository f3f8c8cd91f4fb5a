"""One pass over a loader, and the position from which another process can go on with it."""

import itertools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from decentjax._checks import warn
from decentjax._trees import PyTree, count_examples
from decentjax.data._arrays import as_arrays
from decentjax.data._fingerprints import fingerprint, same_data
from decentjax.data._generators import random_states, restore_random_states
from decentjax.data._json import from_json, to_json

#: The methods that get and set a state: Grain's, then those of TorchData and Hugging Face.
_PROTOCOLS = (("get_state", "set_state"), ("state_dict", "load_state_dict"))
_END = object()
#: A first batch that comes back the same so many more times has no unseeded augmentation.
_TRIES = 8


class Pass:
    """The batches of one epoch of `data`, which is an iterable or a function of the epoch.

    It goes on from an earlier pass's `position`: by the loader's own state, or else by replaying
    the pass with the same random states. If it `insists`, it refuses a replay that differs.
    """

    def __init__(
        self, data: Any, epoch: int, position: dict[str, Any], insists: bool = True
    ) -> None:
        self._data, self._ended = data, False
        #: The last batch that was read.
        self.last: PyTree = None
        self._examples, self._newest = position.get("examples", 0), position.get("newest")
        #: The fingerprint of the pass's first batch.
        self._first = position.get("first")
        if epoch and position.get("random") and getattr(data, "persistent_workers", False):
            iter(data)  # PyTorch draws one more seed when it starts the workers.
        restore_random_states(data, position.get("random", {}))
        #: The random states at the start. After the first batch, only those that it has changed.
        self._random, self._is_new = random_states(data), True
        self._loader = data(epoch) if callable(data) else data
        restored = restore_state(self._loader, position.get("loader"))
        self._batches: Iterator[Any] = iter(self._loader)
        if restored:
            return
        if position.get("iterator") and _methods(self._batches):
            self._restore_iterator(position["iterator"], insists)
        elif position.get("skip") and not self._skip(position) and insists:
            raise ValueError(
                "The loader has come back with other batches than before the run was resumed, so "
                "some examples would be repeated and others missed. Seed it by the epoch, or use a "
                "loader with get_state or state_dict, such as Grain's. If it is new data, or only "
                "its augmentation is random, pass resize=True."
            )

    def read(self) -> PyTree:
        """The next batch, or None."""
        batch = _END if self._ended else next(self._batches, _END)
        if self._is_new:
            now, self._is_new = random_states(self._data), False
            self._random = {name: old for name, old in self._random.items() if old != now.get(name)}
        if batch is _END:
            self._ended = True
            return None
        self.last = as_arrays(batch, "batch")
        self._first = self._first if self._examples else _mark_of(self.last)
        self._examples += count_examples(self.last, "batch")
        return self.last

    def position(self) -> dict[str, Any]:
        """As JSON."""
        if self._ended:
            return {}
        if self.last is not None:
            self._newest = fingerprint(self.last, np.array([_length(self.last) - 1]))
        position = {"examples": self._examples, "newest": self._newest, "random": self._random}
        position["first"] = self._first
        for name, owner in (("loader", self._loader), ("iterator", self._batches)):
            if (state := saved_state(owner)) is not None:
                return position | {name: state}
        return position

    def next_start(self) -> dict[str, Any]:
        """The position that the next epoch starts from, which says how it is shuffled."""
        lasts = not (callable(self._data) or isinstance(self._data, Iterator))
        loader = saved_state(self._data) if lasts else None
        return {"loader": loader, "random": random_states(self._data, self._random)}

    def _restore_iterator(self, state: Any, insists: bool) -> None:
        """A position in other data would skip examples, so that is read from its start."""
        if self._batches is self._loader or self._starts_as_before():
            restore_state(self._batches, state)
        elif insists:
            raise ValueError(
                "The loader starts with another batch than before the run was resumed, so its "
                "saved position would skip examples. If it is new data, pass resize=True."
            )
        else:
            self._batches, self._examples = iter(self._loader), 0

    def _starts_as_before(self) -> bool:
        """True also if there is no telling: if its first batch varies."""
        if self._first is None:
            return True
        mark = _mark_of(next(self._batches, ()))
        if same_data([self._first], [mark]):
            return True
        states = random_states(self._data)
        again = (_mark_of(next(iter(self._loader), ())) for _ in range(_TRIES))
        varies = not all(same_data([mark], [other]) for other in again)
        restore_random_states(self._data, states)
        return varies

    def _skip(self, position: dict[str, Any]) -> bool:
        """Read what was trained on, and tell whether it ends as it did then."""
        wanted, self._examples = self._examples, 0
        if not wanted:  # Format 2 counted batches, and marked the last one.
            is_whole = all(self.read() is not None for _ in range(position["skip"]))
            if position.get("mark") is None or not is_whole:
                return position.get("mark") is None
            return same_data([position["mark"]], [_mark_of(self.last)])
        while self._examples < wanted:
            if self.read() is None:
                return False
        if extra := self._examples - wanted:  # The batch size has changed.
            rest = jax.tree.map(lambda x: x[-extra:], self.last)
            self._batches = itertools.chain([rest], self._batches)
            self.last, self._examples = jax.tree.map(lambda x: x[:-extra], self.last), wanted
        newest = fingerprint(self.last, np.array([_length(self.last) - 1]))
        return same_data([position["newest"]], [newest])


def _mark_of(batch: PyTree) -> list[float]:
    if not jax.tree.leaves(batch):
        return []
    batch = as_arrays(batch, "batch")
    return fingerprint(batch, np.arange(count_examples(batch, "batch")))


def _length(batch: PyTree) -> int:
    return len(jax.tree.leaves(batch)[0])


def _methods(owner: Any) -> tuple[Any, Any] | None:
    pairs = ((getattr(owner, get, None), getattr(owner, put, None)) for get, put in _PROTOCOLS)
    return next((pair for pair in pairs if all(map(callable, pair))), None)


def saved_state(owner: Any) -> Any:
    """The state of a loader or an iterator as JSON, or None if it has none."""
    methods = _methods(owner)
    if methods is None:
        return None
    try:
        return [to_json(methods[0]())]
    except (TypeError, NotImplementedError) as error:
        warn(
            f"The state of {type(owner).__name__} can't be saved ({error}), so a resumed run "
            "will read the batches that it skips."
        )
        return None


def restore_state(owner: Any, state: Any) -> bool:
    methods = None if state is None else _methods(owner)
    if methods is not None:
        methods[1](from_json(state[0]))
    return methods is not None
