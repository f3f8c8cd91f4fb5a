"""The sorter that `order=` stands for."""

from typing import Any

from decentjax._checks import choice
from decentjax.ordering._coordinated import cd_grab
from decentjax.ordering._grab import grab, pair_grab
from decentjax.ordering._reshuffle import random_reshuffle
from decentjax.ordering._sorter import Sorter

BY_NAME: dict[str, type[Sorter]] = {
    factory.__name__: factory for factory in (random_reshuffle, grab, pair_grab, cd_grab)
}


def sorter_for(order: Any, largest_shard: int) -> Sorter | None:
    if order is None:
        return None
    if not isinstance(order, Sorter):
        return BY_NAME[choice("order", order, BY_NAME)](largest_shard)
    if order.num_examples != largest_shard:
        raise ValueError(
            f"The sorter is for {order.num_examples} examples, but the largest shard has "
            f"{largest_shard}. Build it for that many, or pass its name as order."
        )
    return order
