"""Hand an array from device to device, by the collective that suits the links.

XLA's `ppermute` on CPUs starts to send before it says that it is ready to receive. When two hosts
swap over a slow link, the later one's notice waits behind its own data, and the directions take
turns. A sum over the pair uses both at once. Within a host a step is 40% slower with it.
"""

import jax
import jax.numpy as jnp
from jax import lax

from decentjax._trees import on_cpus
from decentjax.collectives._axis import Axis, model_is_sharded

#: A smaller message fits in the sockets' buffers, and a sum would cost it a second round trip.
_LARGE_BYTES = 2**16
_is_on_one_host = False


def expect_one_host() -> None:
    """Devices don't say which processes share a host. All processes must call this, or none."""
    global _is_on_one_host
    _is_on_one_host = True


def _may_span_hosts() -> bool:
    """Of the mapped function's devices."""
    spans_processes = jax.sharding.get_abstract_mesh().size > jax.local_device_count()
    return spans_processes and not _is_on_one_host


def permute(x: jax.Array, axis: Axis, pairs: list[tuple[int, int]]) -> jax.Array:
    """`lax.ppermute` over the devices, bit for bit."""

    def plain(x: jax.Array) -> jax.Array:
        return lax.ppermute(x, axis.device_names, pairs)

    groups = sorted([a, b] for a, b in set(pairs) & {pair[::-1] for pair in pairs} if a < b)
    if not (
        _may_span_hosts()
        and 2 * len(groups) == axis.devices
        and x.size * x.dtype.itemsize >= _LARGE_BYTES
        and any(jnp.issubdtype(x.dtype, kind) for kind in (jnp.floating, jnp.integer))
        and on_cpus()
        and not (axis.is_checked() or model_is_sharded())
    ):
        return plain(x)

    @jax.custom_jvp
    def by_sum(x: jax.Array) -> jax.Array:
        bits = lax.bitcast_convert_type(x, jnp.dtype(f"uint{8 * x.dtype.itemsize}"))
        if len(groups) > 1:  # A new group has only 30 s to connect, so wait for the peer first.
            bits += plain(jnp.zeros((), bits.dtype))
        total = lax.psum(bits, axis.device_names, axis_index_groups=groups)
        return lax.bitcast_convert_type(total - bits, x.dtype)

    by_sum.defjvp(lambda primals, tangents: (by_sum(*primals), plain(*tangents)))
    return by_sum(x)
