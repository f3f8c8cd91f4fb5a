import gc
import os

import jax
import pytest

from tests.processes import QUICK_COMPILER, SECRET

jax.config.update("jax_num_cpu_devices", 8)
os.environ.update(QUICK_COMPILER, DECENTJAX_SECRET=SECRET)
jax.config.update("jax_disable_most_optimizations", bool(QUICK_COMPILER))
if QUICK_COMPILER:
    jax.config.update("jax_traceback_in_locations_limit", 0)
# Tracing makes many objects, and collecting them took a twentieth of the time.
gc.set_threshold(200_000)


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield
