"""The arithmetic of a round, on the host: deltas to bytes and back, and the outer step.

Every island must get the same bits. So nothing here is fused: sums are NumPy's, in a fixed order.
"""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np

from decentjax._trees import PyTree, nbytes
from decentjax.compression import Compressor
from decentjax.islands._by_rows import BY_ROWS, RowCoder
from decentjax.islands._compressors import coders_for, compressor_named, name_of_compressor
from decentjax.islands._eager import evaluate
from decentjax.islands._records import checksum
from decentjax.mixers import Cut
from decentjax.transforms import outer_step

Arrays: TypeAlias = list[np.ndarray]


def as_bytes(array: np.ndarray) -> Any:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def pack(arrays: Iterable[np.ndarray]) -> bytes:
    return b"".join(map(as_bytes, arrays))


def unpack(data: Any, likes: Iterable[Any]) -> Arrays:
    arrays, start = [], 0
    for like in likes:
        arrays.append(np.frombuffer(data, like.dtype, math.prod(like.shape), start))
        arrays[-1], start = arrays[-1].reshape(like.shape), start + arrays[-1].nbytes
    return arrays


def is_finite(arrays: Iterable[np.ndarray]) -> bool:
    return all(np.isfinite(array).all() for array in arrays)


def squared_norm(array: np.ndarray) -> float:
    return float(np.einsum("i,i", array.reshape(-1), array.reshape(-1), dtype=np.float64))


def host_device() -> Any:
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError:
        raise RuntimeError(
            "Islands compute their rounds on the CPU, and JAX was started without it. Add it to "
            "the variable, as in JAX_PLATFORMS=cuda,cpu."
        ) from None


class Part(NamedTuple):
    """One fragment's outer parameters, and the leaves of its outer optimizer's state."""

    params: Arrays
    optimizer: Arrays
    checksum: str

    @classmethod
    def of(cls, params: Iterable[Any], optimizer: Iterable[Any]) -> "Part":
        params, optimizer = list(map(np.asarray, params)), list(map(np.asarray, optimizer))
        return cls(params, optimizer, checksum(*map(as_bytes, params + optimizer)))

    @property
    def rounding(self) -> float:
        """The norm of a delta that holds nothing but rounding errors of these parameters."""
        squares = (float(np.finfo(x.dtype).eps) ** 2 * squared_norm(x) for x in self.params)
        return 4 * math.sqrt(sum(squares))


def state_checksum(parts: Sequence[Part]) -> str:
    return checksum(*(part.checksum.encode() for part in parts))


@dataclasses.dataclass(frozen=True)
class Fragment:
    """`like` is the shapes of its pieces, in the model's tree, with None for the other leaves.

    Methods take a compressor's name. `own` is the user's compressor, which may need its code.
    """

    like: PyTree
    outer: Any = None
    own: Compressor | None = None

    @classmethod
    def all(cls, like: PyTree, cut: Cut, *rest: Any) -> list["Fragment"]:
        return [cls(cut.take(like, i), *rest) for i in range(len(cut.fragments))]

    @functools.cached_property
    def leaves(self) -> list[Any]:
        return jax.tree.leaves(self.like)

    @functools.cached_property
    def _state(self) -> tuple[list[Any], Any]:
        with self.on_host():
            state = None if self.outer is None else jax.eval_shape(self.outer.init, self.like)
        return jax.tree.flatten(state)

    @functools.cached_property
    def traced_step(self) -> Any:
        """On flat lists, since a model's own pytree may be slow to rebuild."""

        def step(params: Arrays, optimizer: Arrays, average: Arrays) -> PyTree:
            state = jax.tree.unflatten(self._state[1], optimizer)
            return outer_step(self.outer, self._tree(params), state, self._tree(average))

        with self.on_host():
            return jax.make_jaxpr(step)(self.leaves, self._state[0], self.leaves)

    @property
    def state_likes(self) -> list[Any]:
        return self.leaves + self._state[0]

    @functools.cached_property
    def state_bytes(self) -> int:
        return nbytes(self.state_likes)

    @contextlib.contextmanager
    def on_host(self) -> Iterator[None]:
        x64 = any(leaf.dtype == np.float64 for leaf in self.leaves)
        with jax.set_mesh(None), jax.default_device(host_device()), jax.enable_x64(x64):
            yield

    def _tree(self, arrays: Arrays) -> PyTree:
        return jax.tree.unflatten(jax.tree.structure(self.like), arrays)

    def compressor(self, name: str) -> Compressor | None:
        return self.own if name == name_of_compressor(self.own) else compressor_named(name)

    @functools.cached_property
    def _known_coders(self) -> dict[str, list[Any]]:
        return {}

    def _coders(self, name: str) -> list[Any]:
        if name not in self._known_coders:
            with self.on_host():
                compressor, by_rows = self.compressor(name), name.endswith(BY_ROWS)
                self._known_coders[name] = (
                    [RowCoder(compressor, self.leaves)]
                    if by_rows
                    else coders_for(compressor, self.leaves)
                )
        return self._known_coders[name]

    def compile(self, name: str) -> None:
        with self.on_host():
            for coder in self._coders(name):
                coder.compile()

    @functools.cached_property
    def delta_bytes(self) -> Callable[[str], int]:
        """Cached, since every commit searches the plans again."""
        return functools.cache(lambda name: nbytes([x.payload for x in self._coders(name)]))

    def start(self, params: Arrays) -> Part:
        with self.on_host():
            state = None if self.outer is None else self.outer.init(self._tree(params))
            return Part.of(params, jax.tree.leaves(state))

    def encode(self, name: str, delta: Arrays, seed: int) -> bytes:
        with self.on_host():
            payloads, first = [], 0
            for coder in self._coders(name):
                leaves, first = delta[first : first + coder.count], first + coder.count
                payloads.append(coder.encode(leaves, np.uint32(seed), first))
            return pack(map(np.asarray, jax.tree.leaves(payloads)))

    def added(self, arrays: Arrays, factor: float, name: str, data: Any) -> Arrays:
        """`arrays`, which it may overwrite, plus `factor` times a delta."""
        coders, flat, first = self._coders(name), list(map(np.ravel, arrays)), 0
        payloads = iter(unpack(data, (like for coder in coders for like in coder.payload)))
        with self.on_host(), np.errstate(all="ignore"):
            for coder in coders:
                leaves, first = flat[first : first + coder.count], first + coder.count
                coder.add(leaves, [next(payloads) for _ in coder.payload], factor)
        return [x.reshape(leaf.shape) for x, leaf in zip(flat, self.leaves, strict=True)]

    def decode(self, name: str, data: Any) -> Arrays:
        return self.added(self._zeros(), 1.0, name, data)

    def _zeros(self) -> Arrays:
        return [np.zeros(leaf.shape, leaf.dtype) for leaf in self.leaves]

    def step(self, part: Part, deltas: Sequence[tuple[float, str, Any]]) -> Part:
        """The outer step along a sum of deltas, each a factor, a compressor's name and its bytes.

        A step that overflows is left out.
        """
        if not deltas:
            return part
        sums = self._zeros()
        for delta in deltas:
            sums = self.added(sums, *delta)
        with self.on_host(), np.errstate(all="ignore"):
            for so_far, leaf in zip(sums, part.params, strict=True):
                so_far += leaf
            moved = evaluate(self.traced_step, *part.params, *part.optimizer, *sums)
            new = Part.of(moved[: len(sums)], moved[len(sums) :])
        return new if is_finite(new.params + new.optimizer) else part
