"""`auto`: the rule that a plan names, and the state that carries the plan."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from decentjax._checks import integer
from decentjax._trees import PyTree, select
from decentjax.collectives import (
    WORKERS,
    AxisName,
    between_machines_only,
    find_axis,
    model_is_sharded,
    resolve,
)
from decentjax.mixers import GatheredMean, Period, compressed_mean
from decentjax.transforms._allreduce import AllreduceState, allreduce
from decentjax.transforms._local import OuterLoop, local_steps
from decentjax.transforms._plan import Plan, Task, plan_for
from decentjax.transforms._transformation import (
    Optimizer,
    Transformation,
    checked_optimizer,
    gradient_like,
)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class AutoState:
    """A checkpoint stores it as it would the rule's state alone, and the plan beside that."""

    #: That of the plan's rule. Without a plan, that of an exact allreduce.
    state: Any
    #: None until the budget and the number of workers are known.
    plan: Plan | None = dataclasses.field(metadata={"static": True})
    #: As the user gave it, so None for a plan that was measured.
    budget: float | None = dataclasses.field(metadata={"static": True})
    #: Its `workers` is 0 if `init` couldn't tell.
    task: Task = dataclasses.field(metadata={"static": True})
    structure: Any = dataclasses.field(metadata={"static": True})
    is_box = has_budget = True

    @property
    def has_rounds(self) -> bool:
        return self.plan is not None and self.plan.every is not None

    def with_plan(self, plan: Plan | None, fresh: Callable[[PyTree], PyTree]) -> "AutoState":
        """The optimizer's state is kept, and the rule's too if it is of the same kind.

        `fresh` gets the shapes of one worker's new state, and gives zeros for all workers.
        """
        if plan == self.plan:
            return self
        params = jax.tree.unflatten(self.structure, self.task.leaves)
        params = optax.LookaheadParams(params, params) if self.task.copies == 2 else params
        old, new = (
            jax.eval_shape(_rule_of(x, optax.identity(), WORKERS).init, params)
            for x in (self.plan, plan)
        )
        state = self.state
        if jax.tree.structure(old) != jax.tree.structure(new):  # type: ignore[operator]
            state = fresh(new)._replace(optimizer=state.optimizer)
        return dataclasses.replace(self, state=state, plan=plan)


def _is_auto(node: Any) -> bool:
    return isinstance(node, AutoState)


def auto_states(tree: PyTree) -> list[AutoState]:
    return list(filter(_is_auto, jax.tree.leaves(tree, is_leaf=_is_auto)))


def map_auto_states(change: Callable[[AutoState], AutoState], tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: change(x) if _is_auto(x) else x, tree, is_leaf=_is_auto)


def last_shared(optimizer: PyTree, params: PyTree, is_last: Any) -> PyTree:
    """One worker's `params`, or under `auto`'s rounds the last round's, which all workers have.

    Averaging the latter sends nothing. But the result of a run, which `is_last`, needs every step.
    """
    leaves, structure = jax.tree.flatten(params)
    for state in auto_states(optimizer):
        shapes = [[leaf.shape for leaf in side] for side in (leaves, state.task.leaves)]
        if state.has_rounds and state.structure == structure and shapes[0] == shapes[1]:
            outer = state.state.outer
            return select(outer.anchored & ~is_last, outer.anchor, params)
    return params


def _rule_of(plan: Plan | None, optimizer: Optimizer, axis_name: AxisName) -> Transformation:
    plan = plan or Plan()
    compressor, local_size = plan.compressor, plan.local_size
    if plan.every is None:
        options = {"compressor": compressor, "local_size": local_size}
        return allreduce(optimizer, **options, axis_name=axis_name)
    if plan.gathers:
        estimate: Any = GatheredMean(compressor, 1.0, local_size=local_size, keeps_unsent=True)
    else:
        estimate = compressed_mean(compressor, local_size=local_size, keeps_unsent=True)
    if local_size > 1:
        optimizer = _by_machine(optimizer, local_size, axis_name)
    loop = OuterLoop(estimate, Period(plan.every), None, True)
    return local_steps("auto", optimizer, loop, axis_name)


def _by_machine(optimizer: Optimizer, local_size: int, axis_name: AxisName) -> Transformation:
    """`optimizer`, with its own state, along the exact mean of a machine's gradients."""

    def update(grads: PyTree, state: Any, params: PyTree = None, **extra: Any) -> Any:
        tx = allreduce(optimizer, axis_name=resolve(axis_name).within(local_size))
        updates, new = tx.update(grads, AllreduceState(None, state), params, **extra)
        return updates, new.optimizer

    return Transformation(optimizer.init, update)


def auto(
    optimizer: Optimizer,
    *,
    bytes_per_step: float | None = None,
    workers: int | None = None,
    axis_name: AxisName = WORKERS,
) -> Transformation:
    """`optimizer`, under the rule that makes the most of a link. Keep your rate, and tune nothing.

    If the exact `allreduce` fits the budget, it is that. Below it, the gradients lose bits; then
    workers take up to 8 local steps between rounds; then the rounds grow sparse; and last, rarer.
    The workers of one machine always average exactly. The workers must start alike.

    Args:
      optimizer: any optax optimizer.
      bytes_per_step: what a worker may send to other machines in a step, on average, as
        `bytes_sent` counts it. With None, `fit` and `Trainer` measure the links and the step, and
        choose; nothing else takes None.
      workers: their number, if you call `init` outside the function that is mapped over them.
      axis_name: the worker axis.

    Returns:
      A transformation. Its state's `plan` prints as the rule that it chose.

    Raises:
      ValueError: from `init`, if the budget is too small. It names the least that works.

    >>> tx = dj.auto(optax.adamw(1e-3), bytes_per_step=10_000, workers=2)
    >>> print(tx.init(jnp.zeros((1024, 1024))).plan)
    sparse_loco(optimizer, 8, compressor=block_max(17), decay=1, keep_unsent=True)
    """
    return planning(optimizer, bytes_per_step, workers, axis_name, exact_by_default=False)


def planning(
    optimizer: Optimizer, budget: Any, workers: Any, axis_name: AxisName, exact_by_default: bool
) -> Transformation:
    inner, budget = checked_optimizer(optimizer), _checked_budget(budget)
    workers = None if workers is None else integer("workers", workers)

    def init(params: PyTree) -> AutoState:
        leaves, structure = jax.tree.flatten(gradient_like(params))
        shapes = tuple(jax.ShapeDtypeStruct(jnp.shape(x), jnp.result_type(x)) for x in leaves)
        task = _task(shapes, workers, axis_name)
        if isinstance(params, optax.LookaheadParams):
            task = dataclasses.replace(task, copies=2)
        plan = plan_for(task, budget) if task.workers and budget is not None else None
        return AutoState(
            _rule_of(plan, inner, axis_name).init(params), plan, budget, task, structure
        )

    def update(grads: PyTree, state: AutoState, params: PyTree = None, **extra: Any) -> Any:
        size = resolve(axis_name).size
        if state.plan is None and not (exact_by_default and budget is None):
            raise ValueError(_NO_BUDGET if budget is None else _NO_WORKERS.format(size))
        if state.plan is not None and (state.budget, state.task.workers) != (budget, size):
            raise ValueError(
                f"This state is of bytes_per_step={state.budget} and {state.task.workers} workers, "
                f"and here it is {budget} and {size}. Call init again, or restore a checkpoint."
            )
        if state.plan and state.plan.local_size > 1 and extra.get("mix_active") is not None:
            raise ValueError("auto can't honour mix_active with several workers on each machine.")
        with between_machines_only():
            rule = _rule_of(state.plan, inner, axis_name)
            updates, new = rule.update(grads, state.state, params, **extra)
        return updates, dataclasses.replace(state, state=new)

    return Transformation(init, update)


_NO_BUDGET = (
    "auto needs bytes_per_step here. Only dj.fit and dj.Trainer's step, outside any jit of your "
    "own, can measure the links and choose."
)
_NO_WORKERS = (
    "auto's plan depends on the number of workers, which init couldn't see. Pass workers={}, or "
    "call init inside the mapped function."
)


def _checked_budget(budget: Any) -> float | None:
    """Its range is checked with the plan, so that the error can name the least that works."""
    if isinstance(budget, jax.core.Tracer):
        raise TypeError(
            "bytes_per_step decides what is compiled, so it can't be traced. Under "
            "optax.inject_hyperparams, list it: static_args=('bytes_per_step',)."
        )
    if budget is None:
        return None
    if isinstance(budget, bool | str) or not hasattr(budget, "__float__") or jnp.ndim(budget):
        raise TypeError(f"bytes_per_step must be a number or None, got {budget!r}.")
    return float(budget)


def _task(leaves: tuple[Any, ...], workers: int | None, axis_name: AxisName) -> Task:
    """Here a machine is a process. `fit` and `Trainer` know which processes share one."""
    axis, processes = find_axis(axis_name), jax.process_count()
    if axis is not None and workers not in (None, axis.size):
        raise ValueError(f"auto was given workers={workers}, but there are {axis.size}.")
    workers = (workers or 0) if axis is None else axis.size
    is_spread = processes > 1 and math.gcd(workers, axis.devices if axis else 0) % processes == 0
    return Task(
        leaves, workers, max(workers // processes, 1) if is_spread else 1, model_is_sharded()
    )
