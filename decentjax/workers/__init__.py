"""Workers on devices: placing them, and compiling a function for them."""

from decentjax.workers._arrays import (
    average_rows,
    each_array,
    local_row,
    repeat_rows,
    require_exact,
    require_leading_axis,
    wide_mean_of_rows,
)
from decentjax.workers._axis_types import retyped
from decentjax.workers._compile import Compiled, Mapped, Queue, compiled_for_each
from decentjax.workers._devices import memory_of
from decentjax.workers._placement import Placement
from decentjax.workers._regions import Regions, Traced, trace_step
from decentjax.workers._workers import Workers, checked_workers, keys_for, with_auto_mesh, zeros_for
