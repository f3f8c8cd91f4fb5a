"""How much each delta of a round counts, so that every token counts alike.

A slow island's delta is both shorter and lighter. So it is each island's progress a step that is
averaged by weight, and the mean is taken for as many steps as the run has advanced (Wang et al.,
"Tackling the Objective Inconsistency Problem in Heterogeneous Federated Optimization", 2020).

A marker with a field `late` has steps that the run has already made without it: `late["steps"]` of
them, during which the run made `late["run_steps"]` with the weight `late["run_weight"]`. Its delta
is its own progress less the run's over those steps, and so corrects the rounds that it missed.
"""

from collections.abc import Sequence

import numpy as np

from decentjax.islands._records import Marker


def fair_factors(markers: Sequence[Marker], last_step: int) -> list[float]:
    """`last_step` is the run's step at this fragment's last round."""
    trained = [marker for marker in markers if marker["steps"] and marker["weight"]]
    total = sum(marker["weight"] for marker in trained)
    reach = max((marker["step"] for marker in trained), default=0) - last_step
    pace = max(min(reach, max(map(_new_steps, trained), default=0)), 0)
    factors, left = {}, float(pace)
    for marker in (marker for marker in trained if "late" in marker):
        steps, weight = marker["late"]["run_steps"] + pace, marker["late"]["run_weight"] + total
        factors[marker["island"]] = _weight_a_step(marker) * steps / weight
        left -= factors[marker["island"]] * _new_steps(marker)
    punctual = [marker for marker in trained if "late" not in marker]
    weight = sum(marker["weight"] for marker in punctual)
    # They make up the pace, but a few steps can't stand in for all that a late island has made.
    left = min(left, max(map(_new_steps, punctual), default=0))
    for marker in punctual:
        steps = max(left, max(pace, 1) * weight / total)
        factors[marker["island"]] = _weight_a_step(marker) * steps / weight
    return [_with_held_back(marker, factors.get(marker["island"])) for marker in markers]


def _with_held_back(marker: Marker, factor: float | None) -> float:
    """A last delta brings what compression had held back, which counts as the earlier ones did."""
    if "held_back" not in marker:
        return factor or 0.0
    norm, earlier = marker["held_back"]["norm"], marker["held_back"]["factor"]
    if factor is None:
        return earlier
    old = min(norm / marker["norm"], 1.0) if marker["norm"] else 0.0
    return old * earlier + (1 - old) * factor


def after_others_finish(own: Marker, markers: Sequence[Marker]) -> tuple[Marker, float]:
    """`own` as it would be without the islands that finish now, and what to scale its residual by.

    They have just sent all that compression held back. This island's factor now grows, so what it
    has held back over the same steps must shrink, or the run would go part of that way twice.
    """
    others = [] if own.get("is_last") else [m for m in markers if "held_back" in m]
    others = [marker for marker in others if marker["accepted"]]
    left = 1 - sum(marker["share"] / marker["accepted"] for marker in others if marker["weight"])
    if not others or left <= 0:
        return own, 1.0
    scale = max(1 - sum(marker["held_back"]["share"] for marker in others), 0.0)
    return own | {name: own[name] / left for name in ("factor", "share")}, scale


def without_overshoot(factors: Sequence[float], samples: Sequence[np.ndarray]) -> list[float]:
    """Scaled so that the model moves no further than the island that went furthest.

    With unequal speeds the factors add up to more than 1. That is right while progress grows with
    the steps, but it would diverge where even the slow islands reach their optimum in a round.
    `samples` are the same few entries of each delta.
    """
    if sum(factors) <= 1 + 1e-9:
        return list(factors)
    rows = np.array([x for x, factor in zip(samples, factors, strict=True) if factor], float)
    moved = np.linalg.norm(np.array([f for f in factors if f]) @ rows)
    scale = np.linalg.norm(rows, axis=1).max() / moved if moved else 1.0
    return [factor * float(np.clip(scale, 1 / sum(factors), 1)) for factor in factors]


def _new_steps(marker: Marker) -> int:
    return marker["steps"] - marker.get("late", {}).get("steps", 0)


def _weight_a_step(marker: Marker) -> float:
    return marker["weight"] / marker["steps"]
