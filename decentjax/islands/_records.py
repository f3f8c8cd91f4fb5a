"""What the small objects of the store hold, in format 2. docs/islands-store.md describes it."""

import hashlib
import json
import math
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

from decentjax.islands._store import DamageError

FORMAT = 2
#: One island's offer in one round, as JSON. `MARKER` lists its fields.
Marker: TypeAlias = dict[str, Any]

MARKER = {
    "island": str,
    #: The checksums of the outer state that it measured from, and of its delta; "" if it has none.
    "base": str,
    "checksum": str,
    "compressor": str,
    #: The names and lengths of the float32 vectors that follow the delta.
    "statistics": dict,
    #: The run's step when it was taken, the island's own steps in it, and their weight.
    "step": int,
    "steps": int,
    "weight": float,
    #: Of the progress, before compression.
    "norm": float,
    #: How long the island needs for a round.
    "seconds": float,
    #: Measurements, for the plan and for `status`.
    "figures": dict,
}
#: A commit adds these to each marker. The delta is added to the model times `factor`. Of its
#: progress, the share `accepted` is thereby used up. Its statistics count by `share`.
VERDICT = {"factor": float, "accepted": float, "share": float}
COMMIT = {"previous": str, "base": str, "markers": list}
SNAPSHOT = {"position": dict, "island": str, "checksums": list, "sizes": list}
POSITION = {"round": int, "previous": str, "step": int, "weight": float, "members": dict}


class Position(NamedTuple):
    """Where a run stands before a round."""

    round: int
    #: The checksum of the last commit, or "" if that is not known.
    previous: str
    #: The run's step, and the sum of all weights.
    step: int
    weight: float
    #: The last round's islands, and the seconds that each needs for a round.
    members: dict[str, float]
    #: For each fragment, the run's step at its last round, and the weight that it has had.
    steps: list[int]
    weights: list[float]
    #: `every`, the `compressor`'s name, and the `round` from which they have held.
    plan: dict[str, Any]
    #: What healthy rounds look like. See `_guard`.
    usual: dict[str, Any]

    @classmethod
    def first(cls, run: dict[str, Any]) -> "Position":
        count, step = len(run["fragments"]), run["start"]["step"]
        return cls(0, "", step, 0.0, {}, [step] * count, [0.0] * count, run["plan"], {})

    def after(self, commit: dict[str, Any], fragment: int) -> "Position":
        counted = [marker for marker in commit["markers"] if marker["accepted"]]
        steps, weights = list(self.steps), list(self.weights)
        steps[fragment] = max([steps[fragment], *(marker["step"] for marker in counted)])
        weights[fragment] += (weight := sum(marker["weight"] for marker in counted))
        return Position(
            self.round + 1,
            commit["checksum"],
            max(self.step, steps[fragment]),
            self.weight + weight,
            {marker["island"]: marker["seconds"] for marker in commit["markers"]},
            steps,
            weights,
            commit.get("plan", self.plan),
            commit.get("usual", self.usual),
        )


def checksum(*parts: Any) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return digest.hexdigest()


def name_of(island: str) -> str:
    """An island is `incarnation.name`, where each start under a name has a higher incarnation."""
    return island.partition(".")[2]


def delta_of(island: str) -> str:
    """The name of its delta among a round's data."""
    return f"delta.{island}"


def incarnation_of(island: str) -> int:
    return int(island.partition(".")[0])


def sealed(record: dict[str, Any]) -> bytes:
    def text(record: dict[str, Any]) -> bytes:
        return json.dumps(record, sort_keys=True).encode()

    return text(record | {"seal": checksum(text(record))})


def unsealed(data: memoryview, name: str) -> dict[str, Any]:
    try:
        record = json.loads(bytes(data))
        del record["seal"]
        if sealed(record) == data:
            return record
    except (ValueError, KeyError, TypeError, RecursionError):
        pass
    raise DamageError(f"{name} fails its checksum")


def checked(fields: Any, types: Mapping[str, Any], key: str) -> dict[str, Any]:
    for name, kind in types.items():
        value: Any = fields.get(name) if isinstance(fields, dict) else None
        if not isinstance(value, kind) or (kind in (int, float) and not 0 <= value < math.inf):
            raise DamageError(f"{key} has no valid {name}")
    return fields
