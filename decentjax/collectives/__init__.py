"""Move arrays between workers. The only caller of `lax` collectives."""

from decentjax.collectives._accelerators import computed_before_sending, gossip_beside_backward
from decentjax.collectives._axis import (
    SPLIT_WORKERS,
    WORKERS,
    Axis,
    AxisName,
    default_axis,
    find_axis,
    largest_under_vmap,
    model_is_sharded,
    rank,
    resolve,
    vary_like,
    vary_over,
    varying_axes,
)
from decentjax.collectives._control import cond, repeat, switch
from decentjax.collectives._exchange import by_row, constant, difference, value, weighted
from decentjax.collectives._hashes import checksum, sketch
from decentjax.collectives._meter import (
    Meter,
    add_counts,
    as_count,
    between_machines_only,
    count_as_float,
    count_value,
    metering,
    record,
    unmetered,
)
from decentjax.collectives._mix import (
    axis_for,
    checked_row,
    checked_step,
    mix,
    neighbor_gather,
    neighbors,
    require_topology,
    sum_over_links,
)
from decentjax.collectives._order import precede_branches
from decentjax.collectives._permute import expect_one_host
from decentjax.collectives._phases import (
    Fork,
    Phase,
    Turn,
    equations,
    has_collectives,
    over_phases,
    overlapped,
    overlaps_collectives,
    scheduled,
)
from decentjax.collectives._reduce import broadcast, consensus_distance, maximum, mean, total
from decentjax.collectives._scatter import (
    all_gather,
    all_to_all,
    chunking,
    dealt_shape,
    from_chunks,
    gather_chunks,
    mean_of_rows,
    scatter_mean,
    to_chunks,
)
from decentjax.collectives._steady import steady_mean, weighted_mean, weighted_share
