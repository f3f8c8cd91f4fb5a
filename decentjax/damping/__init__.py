"""Dampers: schedules that grow the batch size where others decay the learning rate."""

from decentjax.damping._by_measurement import adadamp, adadamp_norm, measurements, radadamp
from decentjax.damping._by_step import cntsdamp_lr, from_schedule, padadamp
from decentjax.damping._damper import Damper, DamperState
from decentjax.damping._geometric import geodamp, geodamp_lr
from decentjax.damping._noise_scale import noise_scale
from decentjax.damping._scale import (
    ScaleByDamperState,
    require_damper_scaling,
    scale_by_damper,
    scales_by_damper,
)

BY_NAME: dict[str, type[Damper]] = {
    factory.__name__: factory
    for factory in (
        adadamp,
        adadamp_norm,
        cntsdamp_lr,
        from_schedule,
        geodamp,
        geodamp_lr,
        noise_scale,
        padadamp,
        radadamp,
    )
}

__all__ = [
    "Damper",
    "DamperState",
    "ScaleByDamperState",
    "adadamp",
    "adadamp_norm",
    "cntsdamp_lr",
    "from_schedule",
    "geodamp",
    "geodamp_lr",
    "noise_scale",
    "padadamp",
    "radadamp",
    "scale_by_damper",
]
