"""When an island sends its statistics, and how it takes the run's into its own."""

import math
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np

from decentjax.islands._mailbox import Pooled
from decentjax.islands._policy import FOR_STATISTICS
from decentjax.islands._replica import Replica
from decentjax.islands._statistics import MODEL_STATE

#: A vector may take this many bytes a round, however small the deltas are.
_LEAST_BYTES = 32
#: `Pace`'s order to mix, and the part of the new vector that is not the island's own.
Mix: TypeAlias = tuple[list[Any], np.ndarray]


class Pooling:
    def __init__(self, sizes: Mapping[str, int], replica: Replica) -> None:
        """`sizes` has the bytes of each of this island's vectors."""
        self.sizes = sizes
        #: The run's vectors that the island's own already hold.
        self._held = dict(replica.statistics)

    def due(self, round_: int, message_bytes: float) -> list[str]:
        """Periods are powers of two, so that islands whose deltas differ in size still meet.

        Batch statistics are a part of the model, which is wrong without recent ones. So they may
        take as many bytes as the deltas.
        """

        def period(name: str) -> int:
            share = 1 if name in MODEL_STATE else FOR_STATISTICS
            budget = max(share * message_bytes, _LEAST_BYTES)
            return 2 ** math.ceil(math.log2(max(self.sizes[name] / budget, 1)))

        return [name for name in self.sizes if round_ % period(name) == 0]

    def after_round(self, pooled: Mapping[str, Pooled]) -> list[Mix]:
        """The island's share of a mean stays its newest vector, and not the one that it sent."""
        self._held |= {name: x.mean for name, x in pooled.items()}
        shared = {name: x for name, x in pooled.items() if x.share < 1}
        return [(["mix", name, x.share], x.mean - x.share * x.own) for name, x in shared.items()]

    def after_others(self, replica: Replica, share: float) -> list[Mix]:
        """Take in the means that were made without this island, which trained `share` of it all.

        A round's mean replaces the run's. So an island that later sends alone, as the last to
        finish does, would otherwise wipe out what the others had measured.
        """
        known = {name: x for name, x in replica.statistics.items() if name in self.sizes}
        new = {name: x for name, x in known.items() if x is not self._held.get(name)}
        self._held |= new
        return [(["mix", name, share], (1 - share) * x) for name, x in new.items()]
