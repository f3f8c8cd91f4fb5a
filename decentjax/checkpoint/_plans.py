"""A resumed run keeps `auto`'s plan, unless it has a new budget, or other workers or machines.

The shape of a state depends on its plan. So a checkpoint is read under the plans that saved it. The
same goes for `streaming_diloco`, if it was saved with whole leaves and would now cut them.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax

from decentjax._trees import PyTree, declared
from decentjax.transforms import AutoState, Plan, auto_states, map_auto_states
from decentjax.workers import Workers, zeros_for


def describe_plans(state: PyTree) -> dict[str, Any]:
    """The fields of a manifest, where they apply."""
    plans = [
        {"budget": auto.budget, "plan": auto.plan and dataclasses.asdict(auto.plan)}
        for auto in auto_states(state)
    ]
    fields = {"plans": plans, "cuts_leaves": bool(declared(state, "uncut_shapes"))}
    return {name: value for name, value in fields.items() if value}


def as_saved(like: PyTree, saved: dict[str, Any], workers: Workers) -> PyTree:
    """`like`, under the plans in the manifest `saved`."""
    if declared(like, "uncut_shapes") and not saved.get("cuts_leaves"):
        like = _uncut(like, workers)
    records = saved.get("plans") or [{"plan": {}}] * len(auto_states(like))  # Or an allreduce's.
    if len(records) != len(auto_states(like)):
        return like
    plans = [None if record["plan"] is None else Plan(**record["plan"]) for record in records]
    return _with_plans(like, plans, workers)


def read_with_plans(
    read: Callable[[PyTree], PyTree], like: PyTree, saved: dict[str, Any], workers: Workers
) -> PyTree:
    """`read(like)`, with the plans that the run goes on under."""
    if not (wanted := auto_states(like)):
        return read(as_saved(like, saved, workers))
    state, records = read(as_saved(like, saved, workers)), saved.get("plans", [])
    found, plans = auto_states(state), [auto.plan for auto in wanted]
    for i, record in enumerate(records if saved["workers"] == workers.size else ()):
        plan, is_same_budget = found[i].plan, wanted[i].budget in (None, record["budget"])
        if plan and is_same_budget and _fits_machines(plan, wanted[i], workers):
            plans[i] = plan
    pairs = zip(found, plans, strict=True)
    if any(old.has_rounds and not (new and new.every) for old, new in pairs):
        state = _in_agreement(state, workers)
    likes = iter(wanted)
    return map_auto_states(lambda x: _boxed_as(x, next(likes)), _with_plans(state, plans, workers))


def _fits_machines(plan: Plan, auto: AutoState, workers: Workers) -> bool:
    """The workers that it averages exactly, outside the budget, must still share a machine."""
    return not workers.placement.spans_processes or auto.task.local_size % plan.local_size == 0


def _boxed_as(auto: AutoState, like: AutoState) -> AutoState:
    """A new plan's state has bare arrays, but `nnx.Optimizer` keeps each in a variable."""
    if auto.plan != like.plan:
        return auto
    return jax.tree.unflatten(jax.tree.structure(like), jax.tree.leaves(auto))


def _uncut(like: PyTree, workers: Workers) -> PyTree:
    def is_cut(node: Any) -> bool:
        return hasattr(type(node), "uncut_shapes")

    zeros = _zeros(like, workers)
    return jax.tree.map(lambda x: zeros(x.uncut_shapes) if is_cut(x) else x, like, is_leaf=is_cut)


def _zeros(state: PyTree, workers: Workers) -> Callable[[PyTree], PyTree]:
    params = state.get("params") if isinstance(state, Mapping) else None
    return functools.partial(zeros_for, workers, params=params)


def _in_agreement(state: PyTree, workers: Workers) -> PyTree:
    """Under a mean of gradients, workers that differ would never come together."""

    def averaged(tree: PyTree) -> PyTree:
        return workers.replicate(workers.average(tree))

    def with_mean_optimizer(auto: AutoState) -> AutoState:
        rule_state = auto.state._replace(optimizer=averaged(auto.state.optimizer))
        return dataclasses.replace(auto, state=rule_state)

    if not (isinstance(state, Mapping) and "params" in state):
        raise ValueError(
            "With this budget auto averages gradients, where the checkpoint's took local steps. "
            'So the parameters have to be averaged: keep them under "params" in a dict state.'
        )
    return map_auto_states(with_mean_optimizer, {**state, "params": averaged(state["params"])})


def _with_plans(state: PyTree, plans: list[Plan | None], workers: Workers) -> PyTree:
    if plans == [auto.plan for auto in auto_states(state)]:
        return state
    zeros, left = _zeros(state, workers), iter(plans)
    return map_auto_states(lambda auto: auto.with_plan(next(left), zeros), state)
