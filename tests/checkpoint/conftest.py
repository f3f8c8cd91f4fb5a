"""Put back the defaults of version 0.2, which CHANGELOG.md lists under "Changed results".

A run that goes on from a stored state then has to end just where that version did, which shows that
all of the state was read.
"""

import functools

import jax.numpy as jnp
import optax
import pytest

import decentjax as dj
from decentjax.mixers import _needs
from decentjax.training import _batches, _loop
from decentjax.transforms import _completing, _registry, _sharing

OUTER = optax.sgd(0.7, momentum=0.9, nesterov=True)
NAMES = {
    "top_k": ("allreduce", {"compressor": dj.compression.top_k(0.01)}),
    "scaled_sign": ("allreduce", {"compressor": dj.compression.scaled_sign()}),
    "diloco": ("diloco", {"outer": OUTER}),
    "streaming_diloco": ("streaming_diloco", {"outer": OUTER}),
}


@pytest.fixture(scope="module")
def old_defaults():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_batches, "evened_out", jnp.minimum)
        patch.setattr(_loop.Loop, "close_windows", lambda _: None)
        patch.setattr(_loop, "_reused_programs", _loop._Programs)
        patch.setattr(_completing, "_needs_usual_weight", lambda _: False)
        patch.setattr(_sharing, "_roles", lambda _: [])
        patch.setattr(_needs, "_drives_apart", lambda *_: False)
        for name, (now, options) in NAMES.items():
            build = functools.partial(_registry._ALGORITHMS[now], **options)
            patch.setitem(_registry._ALGORITHMS, name, build)
        yield
