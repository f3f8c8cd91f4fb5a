"""What the fields of optax's own states mean. Ours say what they are by their attributes."""

from collections.abc import Iterator
from typing import Any

import jax
import optax

from decentjax._trees import PyTree, declared, nodes

#: The roles of the fields that workers must share. A second moment is never negative, so that the
#: means of its rows and columns can stand for it. The others are averaged whole.
SECOND_MOMENT, WHOLE = "second moment", "whole"
_SECOND_MOMENTS = ("nu", "nu_max", "sum_of_squares", "e_g", "e_x", "v", "v_row", "v_col")
_ROLES = dict.fromkeys((*_SECOND_MOMENTS, "exp_avg_sq"), SECOND_MOMENT) | {
    "z": WHOLE,  # A schedule-free optimizer's copy of the parameters.
    "step_sizes": WHOLE,
}
#: The states that use those names otherwise. A centred variance is `nu - mu**2`, so both are mixed.
_OWN_ROLES = {
    "ScaleByAdanState": {"n": SECOND_MOMENT},
    "ScaleByRStdDevState": {"mu": WHOLE, "nu": WHOLE},
    "ScaleByRStdDevWithCountState": {"mu": WHOLE, "nu": WHOLE},
    "ScaleBySM3State": {"mu": SECOND_MOMENT},
    "SophiaState": {"nu": WHOLE},
}
#: An optimizer with one of these fields makes updates that don't depend on the gradient's scale.
_NORMALISING = ("mu", "nu", "v", "e_g", "step_sizes", "sum_of_squares")


def _is_named_tuple(node: Any) -> bool:
    return isinstance(node, tuple) and hasattr(node, "_fields")


def _is_of_optax(node: Any) -> bool:
    return _is_named_tuple(node) and type(node).__module__.startswith("optax.")


def roles_of_fields(node: Any) -> dict[str, str]:
    if _is_of_optax(node):
        roles = _OWN_ROLES.get(type(node).__name__, _ROLES)
    else:  # Of other states only Adam's name is known. A model's parameters may have it too.
        roles = {"nu": SECOND_MOMENT} if type(node).__name__.endswith("State") else {}
    return {field: roles[field] for field in getattr(node, "_fields", ()) if field in roles}


def roles_of_leaves(state: PyTree) -> list[str | None]:
    """For each leaf of `state`, its role if workers must share it."""
    roles: list[str | None] = []
    for node in jax.tree.leaves(state, is_leaf=_is_named_tuple):
        if not _is_named_tuple(node):
            roles.append(None)
            continue
        for field, part in node._asdict().items():
            role = roles_of_fields(node).get(field)
            roles += [role] * len(jax.tree.leaves(part)) if role else roles_of_leaves(part)
    return roles


def normalises(state: PyTree) -> bool:
    return any(declared(state, field) for field in _NORMALISING)


def optimizer_names(state: PyTree) -> list[str]:
    """The classes of the states that tell optimizers apart, such as Adam and AdaBelief."""
    return [type(node).__name__ for node in nodes(state) if _is_of_optax(node) and normalises(node)]


def skips_by_worker(state: PyTree) -> list[PyTree]:
    """The states of what `optax.apply_if_finite` skips on one worker, while the others run it."""
    return [node.inner_state for node in nodes(state) if isinstance(node, optax.ApplyIfFiniteState)]


def with_injected_numbers_of(new: PyTree, saved: PyTree) -> PyTree:
    """`saved`, with the settings that `optax.inject_hyperparams` keeps in `new`."""

    def is_injected(node: Any) -> bool:
        return isinstance(node, optax.InjectStatefulHyperparamsState)

    def merged(old: Any) -> Any:
        if not is_injected(old):
            return old
        schedules = {name: old.hyperparams[name] for name in old.hyperparams_states}
        fresh = next(settings)
        inner = with_injected_numbers_of(fresh.inner_state, old.inner_state)
        return old._replace(hyperparams=fresh.hyperparams | schedules, inner_state=inner)

    # In order, and not by place, since `auto`'s state around them depends on its plan.
    settings = filter(is_injected, jax.tree.leaves(new, is_leaf=is_injected))
    return jax.tree.map(merged, saved, is_leaf=is_injected)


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
