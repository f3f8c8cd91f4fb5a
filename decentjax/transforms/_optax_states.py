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
    "estim_lr": WHOLE,  # A worker with a lower rate would count for less.
}
#: The states that use those names otherwise. A centred variance is `nu - mu**2`, so both are mixed.
_OWN_ROLES = {
    "ReduceLROnPlateauState": {"scale": WHOLE},  # Each worker lowers it by its own loss.
    "ScaleByAdanState": {"n": SECOND_MOMENT},
    "ScaleByRStdDevState": {"mu": WHOLE, "nu": WHOLE},
    "ScaleByRStdDevWithCountState": {"mu": WHOLE, "nu": WHOLE},
    "ScaleBySM3State": {"mu": SECOND_MOMENT},
    "SophiaState": {"nu": WHOLE},
}
#: What islands do with other fields. A momentum is cleared after a divergence, the count that
#: corrects a second moment's bias is shared with it, and a schedule's step follows the run's.
MOMENTUM, COUNT, STEP = "momentum", "count", "step"
_MOMENTA = dict.fromkeys(("mu", "trace", "exp_avg"), MOMENTUM)
#: By class, since optax doesn't export all of them.
_STEPS = {
    "ScaleByScheduleState": "count",
    "WrappedScheduleState": "count",
    "WeightDecaySchedule": "count",
    "AddNoiseState": "count",
    "ConditionallyMaskState": "step",
    "ConditionallyTransformState": "step",
}
#: Their second moments mean nothing without their own estimates of the rate.
_SELF_TUNING = ("ProdigyState", "MechanicState")
#: These fields are copies of the parameters, which an island moves with them.
_COPIES = ("z", "x0", "params0", "init_params", "init_particles")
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


def _roles_between_islands(node: Any) -> dict[str, str]:
    """Islands differ in age, so they share a second moment only with all that it is scaled by.

    That is not known of others' states.
    """
    if not _is_of_optax(node):
        return {}
    if (name := type(node).__name__) in _STEPS:
        return {_STEPS[name]: STEP}
    roles = {} if name in _SELF_TUNING else roles_of_fields(node)
    count = {"count": COUNT} if SECOND_MOMENT in roles.values() else {}
    return _MOMENTA | count | {field: role for field, role in roles.items() if role != WHOLE}


def roles_of_leaves(state: PyTree, between_islands: bool = False) -> list[str | None]:
    """For each leaf of `state`, its role, if it has one."""
    roles: list[str | None] = []
    for node in jax.tree.leaves(state, is_leaf=_is_named_tuple):
        if not _is_named_tuple(node):
            roles.append(None)
            continue
        table = _roles_between_islands(node) if between_islands else roles_of_fields(node)
        for field, part in node._asdict().items():
            if role := table.get(field):
                roles += [role] * len(jax.tree.leaves(part))
            else:
                roles += roles_of_leaves(part, between_islands)
    return roles


def copies_of_parameters(state: PyTree) -> list[PyTree]:
    """The parts of `state` that are to move with the parameters. Each is a tree like those."""
    of_optax = (node for node in nodes(state) if _is_of_optax(node))
    copies = [getattr(node, name) for node in of_optax for name in _COPIES if name in node._fields]
    return copies + [copy for own in declared(state, "copies_of_parameters") for copy in own]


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
