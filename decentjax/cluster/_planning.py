"""Give `auto` what only a driver knows: the machines, and what a step and a message cost."""

import dataclasses
import functools
import logging
import math
import sys
from collections.abc import Callable
from typing import Any

import jax

from decentjax._trees import PyTree, is_traced
from decentjax.cluster._links import Costs, measure, workers_a_machine
from decentjax.transforms import AutoState, Plan, Task, auto_states, map_auto_states, plan_for
from decentjax.workers import Workers, zeros_for

logger = logging.getLogger("decentjax")
#: Compression is taken to need this many times the steps, so that it must gain clearly.
_MORE_STEPS = 1.05
#: Below 4 bits, the steps also grow as this power of the saving: 1.8 times at a hundredth.
_POWER = 1 / 8
#: Two machines lose almost nothing at first, and need twice the steps at this saving.
_DOUBLING_FOR_TWO = 1000


def planned(state: Any, workers: Workers) -> Any:
    """A `Trainer`'s new state, with plans that know the machines. One process has no slow link."""
    if not auto_states(state["optimizer"]):
        return state
    local_size = workers_a_machine(workers)

    def plan(auto: AutoState) -> AutoState:
        task = dataclasses.replace(auto.task, local_size=local_size)
        auto = dataclasses.replace(auto, task=task)
        if auto.budget is None and workers.placement.spans_processes and task.machines > 1:
            return auto
        plan = plan_for(task, math.inf if auto.budget is None else auto.budget)
        return auto.with_plan(plan, _zeros(state, workers))

    return state | {"optimizer": map_auto_states(plan, state["optimizer"])}


def measured(state: Any, workers: Workers, forward: Callable[[], Any], is_first: bool) -> Any:
    """`state` before a step, with the plans that it lacks. The first step logs the others too.

    `forward()` makes a forward pass on every worker.
    """
    autos = auto_states(state["optimizer"])
    for auto in autos if is_first else ():
        if auto.plan:
            logger.info(_line(auto.task, auto.plan))
    if all(auto.plan for auto in autos) or is_traced(state):
        return state

    def plan(auto: AutoState) -> AutoState:
        if auto.plan:
            return auto
        plan = soonest(auto.task, costs := measure(workers, auto.task, forward))
        logger.info(line := f"{_line(auto.task, plan)}; {costs}")
        if jax.process_index() == 0 and not logger.isEnabledFor(logging.INFO):
            print(line, file=sys.stderr)  # Without it, nobody could repeat the run.
        return auto.with_plan(plan, _zeros(state, workers))

    return state | {"optimizer": map_auto_states(plan, state["optimizer"])}


def soonest(task: Task, costs: Costs) -> Plan:
    """The plan that should reach a loss first, of those that some budget gives."""
    exact = Plan(local_size=task.local_size)
    lossless = task.bytes_per_step(dataclasses.replace(exact, bits=4))

    def seconds(plan: Plan) -> float:
        if plan.compressor is None:
            return costs.gradient + costs.latency + costs.per_byte * task.bytes_per_step(exact)
        sent, codec = task.bytes_per_step(plan), costs.codec
        # Each stage waits for the link. A round's passes over the model cost about one more codec.
        exchange = (1 if plan.gathers else 2) * (codec + costs.latency) + codec
        step = costs.gradient + exchange / (plan.every or 1) + costs.per_byte * sent
        saving = max(lossless / max(sent, 1), 1)
        steps = 1 + saving / _DOUBLING_FOR_TWO if task.machines == 2 else saving**_POWER
        return step * _MORE_STEPS * steps

    return plan_for(task, task.least_budget(min(task.plans(), key=seconds)))


def _line(task: Task, plan: Plan) -> str:
    return f"dj.auto: {plan}, as with bytes_per_step={task.least_budget(plan)}"


def _zeros(state: Any, workers: Workers) -> Callable[[PyTree], PyTree]:
    return functools.partial(zeros_for, workers, params=state["params"])
