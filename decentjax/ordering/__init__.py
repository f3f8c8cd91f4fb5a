"""Sorters: the order in which each worker visits its examples."""

from decentjax.ordering._by_name import BY_NAME, sorter_for
from decentjax.ordering._coordinated import cd_grab
from decentjax.ordering._grab import grab, pair_grab
from decentjax.ordering._herding import herding_bound
from decentjax.ordering._reshuffle import random_reshuffle
from decentjax.ordering._sorter import Sorter, SorterState, padding_last

__all__ = [
    "Sorter",
    "SorterState",
    "cd_grab",
    "grab",
    "herding_bound",
    "pair_grab",
    "random_reshuffle",
]
