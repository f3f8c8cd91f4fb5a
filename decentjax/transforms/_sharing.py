"""Share what an optimizer must not keep to itself, for at most an eighth more bytes.

If the workers' data differ, so do their second moments. Each then scales its gradient otherwise,
and they agree on a point that is not the optimum, however small the rate. An optimizer's own copies
of the parameters drift apart without bound.

So a rule now and then mixes these over its own links, exactly. That needs no state.
"""

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import optax

from decentjax._packing import Packing
from decentjax._trees import PyTree, cast_like, declared, is_floating, nbytes, wide_dtype
from decentjax.collectives import cond, model_is_sharded, repeat, scheduled
from decentjax.mixers import Mixer, Round, Route, move
from decentjax.transforms._optax_states import SECOND_MOMENT, WHOLE, roles_of_leaves
from decentjax.transforms._transformation import Optimizer, Transformation, checked_optimizer

#: The bytes for sharing, as a share of the rule's own.
_BUDGET = 1 / 8
#: Sharing more often than every so many steps gains nothing.
_SHORTEST_PERIOD = 8
#: If whole second moments would have to wait longer, the means of their rows and columns travel.
_LONGEST_PERIOD = 64
#: About the least float32 whose reciprocal is finite.
_TINY = 2e-38


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class KeptLocal:
    """Marks an optimizer's state. A checkpoint stores it as it would the state alone."""

    state: optax.OptState
    #: Whether its gradients are to stay local too.
    sends_nothing: bool = dataclasses.field(default=False, metadata={"static": True})
    is_box = replaces_sharing = keeps_local = True


def kept_local(optimizer: Optimizer, *, sends_nothing: bool = False) -> Transformation:
    inner = checked_optimizer(optimizer)

    def update(grads: PyTree, state: KeptLocal, params: PyTree = None, **extra: Any) -> Any:
        updates, new = inner.update(grads, state.state, params, **extra)
        return updates, KeptLocal(new, sends_nothing)

    return Transformation(lambda params: KeptLocal(inner.init(params), sends_nothing), update)


def _roles(state: PyTree) -> list[str | None]:
    return [] if declared(state, "replaces_sharing") else roles_of_leaves(state)


def require_route(name: str, state: PyTree, params: PyTree, mixer: Mixer) -> None:
    if any(_roles(state)) and mixer.routes(params, 2**20, 0) is None:
        raise ValueError(
            f"{name} shares the optimizer's second moments, or the workers would agree on a biased "
            f"model, but it can't do that safely over {mixer!r}. Say how, with "
            'dj.share_state(optimizer, mixer, "nu"), or keep them local with '
            "dj.share_state(optimizer, None), which suits workers whose data are alike."
        )


def sharing(
    state: PyTree, params: PyTree, mixer: Mixer, round_: Round
) -> Callable[[PyTree], PyTree]:
    """A function of the optimizer's state after this step, which mixes the parts that are due.

    Call this before the rule's own exchange. A step that shares is then a phase of its own, and the
    other phases hold no branch that would keep their exchanges from overlapping.
    """
    pairs, roles, jobs = jax.tree.leaves_with_path(state), _roles(state), []
    for route, budget in _budgets(params, mixer, round_) if any(roles) else ():
        on_route = [
            i for i, (path, x) in enumerate(pairs) if _is_on(route, path) and is_floating(x)
        ]
        groups = {
            role: [i for i in on_route if roles[i] == role] for role in (SECOND_MOMENT, WHOLE)
        }
        groups = {role: group for role, group in groups.items() if group}
        for role, group in groups.items():
            plan = _Plan(route, budget / len(groups), role == SECOND_MOMENT)
            like = [pairs[i][1] for i in group]
            jobs.append((group, plan.on_this_step(like, round_, in_place=not mixer.traits.exact)))

    def share(state: PyTree) -> PyTree:
        leaves, structure = jax.tree.flatten(state)
        for group, job in jobs:
            for i, leaf in zip(group, job([leaves[i] for i in group]), strict=True):
                leaves[i] = leaf
        return jax.tree.unflatten(structure, leaves)

    return share


def shared_numbers(numbers: jax.Array, params: PyTree, mixer: Mixer, round_: Round) -> jax.Array:
    """The same for one small array."""
    for route, budget in _budgets(params, mixer, round_):
        (numbers,) = _Plan(route, budget, False).on_this_step([numbers], round_, False)([numbers])
    return numbers


def _budgets(params: PyTree, mixer: Mixer, round_: Round) -> Iterator[tuple[Route, float]]:
    workers = round_.axis.size
    for route in (workers > 1 and mixer.routes(params, workers, round_.number)) or ():
        own = [x for path, x in jax.tree.leaves_with_path(params) if _is_on(route, path)]
        if nbytes(own):
            yield route, _BUDGET * nbytes(own)


def _is_on(route: Route, path: tuple[Any, ...]) -> bool:
    """The path of a leaf of an optimizer's state ends as that of its parameter does."""
    return route.paths is None or any(path[i:] in route.paths for i in range(len(path) + 1))


@dataclasses.dataclass(frozen=True)
class _Plan:
    route: Route
    #: The bytes that it may put through the route's mixer in `route.steps` steps.
    budget: float
    is_second_moment: bool

    def period(self, size: int) -> Any:
        """For a message of `size` bytes. It falls on steps on which the rule sends anyway."""
        steps, every = self.route.steps * size / self.budget, self.route.every
        if isinstance(steps, float):
            return every * math.ceil(round(max(steps, _SHORTEST_PERIOD) / every, 9))
        return every * jnp.ceil(jnp.maximum(steps, _SHORTEST_PERIOD) / every).astype(jnp.int32)

    def on_this_step(self, leaves: list[Any], round_: Round, in_place: bool) -> Callable[..., Any]:
        """A function that mixes arrays like `leaves`, if that is due."""
        period = self.period(nbytes(leaves))
        factors = self.is_second_moment and isinstance(period, int) and period > _LONGEST_PERIOD
        if factors:
            period = self.period(nbytes(jax.eval_shape(lambda: list(map(margins_of, leaves)))))
        period = min(period, 2**31 - 1) if isinstance(period, int) else period
        due = (round_.number + 1) % period == 0
        sides = [lambda: False, lambda: True]
        if not scheduled(due, sides, round_.axis, otherwise=lambda: True):
            return lambda leaves: leaves
        extra = {name: value for name, value in round_.extra.items() if name != "mix_weights"}
        this_round = round_._replace(number=round_.number // period, extra=extra)

        def mix(_: Any, leaves: list[jax.Array]) -> list[jax.Array]:
            return cast_like(self._mixed(leaves, this_round, factors), leaves)

        def if_due(leaves: list[jax.Array]) -> list[jax.Array]:
            if in_place:  # A branch would copy the leaves on every step. A loop has no derivative.
                return repeat(due.astype(jnp.int32), mix, leaves, round_.axis)
            return cond(due, lambda: mix(0, leaves), lambda: leaves, round_.axis)

        return if_due

    def _mixed(self, leaves: list[jax.Array], round_: Round, factors: bool) -> list[jax.Array]:
        mixer, workers = self.route.mixer, round_.axis.size
        stacks = Packing(leaves, [(1, *leaf.shape) for leaf in leaves], model_is_sharded())
        old = stacks.join(leaves)
        sent = stacks.map(lambda _, x: margins_of(x), old) if factors else old
        if mixer.traits.keeps_agreement:
            new = move(mixer, sent, mixer.memory(sent), round_)[0].value
        else:  # A push mixer's rows don't sum to 1, so a weight travels along.
            both = sent, jnp.ones((), jnp.float32)
            new, weight = move(mixer, both, mixer.memory(both), round_)[0].value
            new = optax.tree.scale(1 / weight, new)
        if factors:
            new = stacks.map(lambda _, x, margins: from_margins(margins, x), old, new)
            if round_.active is not None:
                new = [jnp.where(round_.active > 0, a, b) for a, b in zip(new, old, strict=True)]
        if self.is_second_moment:
            # A true mean is at least this. An estimate far below it would make a step far too long.
            new = [
                x if jnp.iscomplexobj(x) else jnp.maximum(x, y / workers)
                for x, y in zip(new, old, strict=True)
            ]
        return stacks.split(new)


def margins_of(moment: jax.Array) -> tuple[jax.Array, ...]:
    """The means of a matrix's rows and of its columns. A vector travels whole."""
    if moment.ndim < 2 or moment.size <= moment.shape[-1] + math.prod(moment.shape[:-1]):
        return (moment,)
    # A division before the sum is part of its kernel, and one after it would be another.
    moment, columns = moment.astype(wide_dtype(moment)), moment.shape[-1]
    rows = moment.size // columns
    return (moment / columns).sum(-1), (moment / rows).sum(tuple(range(moment.ndim - 1)))


def from_margins(margins: tuple[Any, ...], like: Any) -> Any:
    """The matrix of rank one that has these means, as in Adafactor."""
    if len(margins) == 1:
        return margins[0]
    rows, columns = margins
    return (rows[..., None] * (columns * (1 / (columns.mean() + _TINY)))).astype(like.dtype)
