"""DeMo's compression: a cosine transform of each tile, and its largest coefficients."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy  # It imports `scipy.fft`, which is slow to load, on first use.

from decentjax._trees import PyTree, widen
from decentjax.compression._compressor import Compressor, as_real, restore
from decentjax.compression._levels import magnitudes
from decentjax.compression._sparse import places_of_largest, whole


def _tiled(shape: tuple[int, ...], side: int) -> list[int]:
    """Each axis as two: the number of tiles, and its largest divisor up to `side`."""
    sides = [max(d for d in range(1, side + 1) if n % d == 0) for n in shape]
    return [size for n, d in zip(shape, sides, strict=True) for size in (n // d, d)]


def cosine_transform(x: jax.Array, side: int, *, inverse: bool = False) -> jax.Array:
    """The orthonormal DCT-II of each tile, in its place."""
    tiles = widen(x).reshape(_tiled(x.shape, side))
    for axis in range(1, tiles.ndim, 2):
        basis = scipy.fft.dct(np.eye(tiles.shape[axis]), norm="ortho")
        basis = jnp.asarray(basis.T if inverse else basis, tiles.dtype)
        tiles = jnp.moveaxis(jnp.tensordot(tiles, basis, (axis, 0), precision="highest"), -1, axis)
    return tiles.reshape(x.shape)


@dataclasses.dataclass(frozen=True)
class TileTopK(Compressor):
    """The `count` entries of largest magnitude in each tile."""

    count: int
    side: int

    def _layout(self, shape: tuple[int, ...]) -> tuple[list[int], list[int], tuple[int, int]]:
        """The tiled shape, the order that puts a tile's axes last, and (tiles, entries)."""
        tiled = _tiled(shape, self.side)
        order = [*range(0, len(tiled), 2), *range(1, len(tiled), 2)]
        return tiled, order, (math.prod(tiled[::2]), math.prod(tiled[1::2]))

    def encode(self, x: jax.Array) -> PyTree:
        tiled, order, (tiles, entries) = self._layout(x.shape)
        rows = whole(as_real(x)).reshape(tiled).transpose(order).reshape(tiles, entries)
        count = min(self.count, entries)
        places = jax.vmap(lambda row: places_of_largest(magnitudes(row), count))(rows)
        narrow = np.min_scalar_type(entries - 1)
        return jnp.take_along_axis(rows, places, 1), places.astype(narrow)

    def decode(self, payload: PyTree, like: Any) -> jax.Array:
        (values, places), (tiled, order, flat) = payload, self._layout(like.shape)
        rows = jnp.zeros_like(values, shape=flat)
        rows = rows.at[jnp.arange(len(rows))[:, None], places.astype(jnp.int32)].set(values)
        return restore(rows.reshape([tiled[i] for i in order]).transpose(np.argsort(order)), like)
