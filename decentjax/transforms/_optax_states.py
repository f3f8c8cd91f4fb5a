"""What the fields of optax's own states mean. Ours say what they are by their attributes."""

from collections.abc import Iterator
from typing import Any

import jax
import optax

from decentjax._trees import PyTree, declared, nodes

#: Fields that hold a second moment of the gradient.
_SECOND_MOMENTS = ("nu",)
#: An optimizer with one of these fields makes updates that don't depend on the gradient's scale.
_NORMALISING = (*_SECOND_MOMENTS, "mu", "v", "e_g", "step_sizes", "sum_of_squares")


def second_moments(state: PyTree) -> list[jax.Array]:
    return jax.tree.leaves([declared(state, field) for field in _SECOND_MOMENTS])


def normalises(state: PyTree) -> bool:
    return any(declared(state, field) for field in _NORMALISING)


def injected_numbers(state: PyTree) -> Iterator[tuple[str, Any]]:
    """The settings that `optax.inject_hyperparams` keeps in the state, but for its schedules."""
    for node in nodes(state):
        if isinstance(node, optax.InjectStatefulHyperparamsState):
            for name in sorted(node.hyperparams.keys() - node.hyperparams_states.keys()):
                yield name, node.hyperparams[name]


def with_schedules_advanced(state: PyTree, steps: int) -> PyTree:
    # optax doesn't export the state of an injected schedule.
    kinds = optax.ScaleByScheduleState, type(optax.schedules.WrappedSchedule(abs).init())

    def advance(node: Any) -> Any:
        return node._replace(count=node.count + steps) if isinstance(node, kinds) else node

    return jax.tree.map(advance, state, is_leaf=lambda node: isinstance(node, kinds))
