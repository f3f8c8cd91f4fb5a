"""Adam for workers that step on their own: shared moments, and moments of larger batches."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import optax

from decentjax._trees import (
    PyTree,
    cast_like,
    is_floating,
    new_count,
    nodes,
    select,
    wide_zeros,
    widen,
)
from decentjax.collectives import WORKERS, AxisName
from decentjax.mixers import (
    Mixer,
    Needs,
    Period,
    checked_period,
    merged,
    only,
    setting,
)
from decentjax.topology import Topology
from decentjax.transforms._qadam import checked_decay
from decentjax.transforms._rule import Mix, rule
from decentjax.transforms._sharing import kept_local
from decentjax.transforms._transformation import (
    Optimizer,
    Transformation,
    inner_optimizer,
    pickled_as,
)


class ShareState(NamedTuple):
    count: jax.Array  # type: ignore[assignment]
    inner: optax.OptState
    mixer: Any

    @property
    def replaces_sharing(self) -> bool:
        return True


def share_state(
    optimizer: Optimizer,
    mixer: Mixer | Topology | None,
    fields: str | Sequence[str] = (),
    *,
    axis_name: AxisName = WORKERS,
) -> Transformation:
    """`optimizer`, with some fields of its state mixed after each of its steps.

    A rule around an optimizer shares its second moments, and any copies of the parameters, by
    itself: otherwise workers whose data differ agree on a biased model. That takes at most an
    eighth more bytes. Any `share_state` inside the rule replaces it, and
    `share_state(optimizer, None)` keeps all the state local, as the papers do.

    Inside `local_sgd`, with a longer period for each of Adam's moments, this is DES-LOC. (We could
    not check that against the paper's text.)

    Args:
      optimizer: any optax optimizer.
      mixer: a topology, or a mixer that is exact and undelayed: another could make `nu` negative.
        None shares nothing.
      fields: names of fields at any depth of the state, such as Adam's "nu".
      axis_name: the worker axis.

    Returns:
      A transformation.

    >>> m = dj.mixers
    >>> adam = dj.share_state(optax.adam(1e-3), m.every(m.mean(), 60), "nu")
    >>> tx = dj.local_sgd(dj.share_state(adam, m.every(m.mean(), 30), "mu"), 10)

    Iacob et al., "DES-LOC: Desynced Low Communication Adaptive Optimizers for Training Foundation
    Models", 2025. https://arxiv.org/abs/2505.22549
    """
    if mixer is None:
        return kept_local(optimizer)
    inner, names = inner_optimizer(optimizer), {fields} if isinstance(fields, str) else set(fields)

    def shared(state: PyTree) -> tuple[list[Any], PyTree]:
        """For each leaf whether it is mixed, and a tree of those that are."""
        paths = (path for path, _ in jax.tree.leaves_with_path(state))
        labels: list[Any] = [any(getattr(k, "name", "") in names for k in path) for path in paths]
        return labels, only(state, labels, True)

    def init(params: PyTree) -> dict[str, Any]:
        state = inner.init(params)
        known = {name for node in nodes(state) for name in getattr(node, "_fields", ())}
        if (
            not names
            or names - known
            or not all(map(is_floating, jax.tree.leaves(shared(state)[1])))
        ):
            raise ValueError(
                "fields must name floating-point fields of the optimizer's state, which has "
                f"{sorted(known)}; got {fields!r}."
            )
        return {"inner": state}

    def update(
        grads: PyTree, state: ShareState, params: PyTree, mix: Mix, **extra: Any
    ) -> tuple[PyTree, ShareState]:
        updates, new = inner.update(grads, state.inner, params, **extra)
        labels, parts = shared(new)
        return updates, state._replace(inner=merged(new, labels, {True: mix(parts).value}))

    return rule(
        "share_state",
        mixer,
        ShareState,
        init,
        update,
        needs=Needs(exact=True, no_delay=True),  # Or a second moment could turn negative.
        sends=lambda _, state: shared(state.inner)[1],
        needs_params=False,
        axis_name=axis_name,
    )


class AccumAdamState(NamedTuple):
    count: jax.Array  # type: ignore[assignment]
    mu: PyTree
    nu: PyTree
    #: The sum of the gradients that the moments have not seen yet.
    total: PyTree


def accum_adam(
    learning_rate: optax.ScalarOrSchedule,
    *,
    every: int = 4,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
    weight_decay: float = 0.0,
) -> Transformation:
    """AccumAdam: Adam whose moments advance once in `every` steps, on those steps' mean gradient.

    Each step is Adam's from those moments and its own gradient, which it doesn't store in them. So
    a worker's small batch doesn't inflate the second moment. It sends nothing: its authors use it
    in `neighbor_average(..., mode="adapt_with_combine")`. It matches decent-dp's `AccumAdamW`.

    Args:
      learning_rate: a number or a schedule.
      every: raise it with the number of workers. At 1 this is AdamW.
      b1: the decay of the first moment.
      b2: the decay of the second.
      eps: added to the denominator.
      weight_decay: as in AdamW.

    Returns:
      An optimizer.

    >>> adam = dj.accum_adam(1e-3)
    >>> tx = dj.neighbor_average(dj.topology.base_graph(8), adam, mode="adapt_with_combine")

    Wang et al., "From Promise to Practice: Realizing High-performance Decentralized Training",
    2024. https://arxiv.org/abs/2410.11998
    """
    rate = learning_rate if callable(learning_rate) else setting("learning_rate", learning_rate, 0)
    period, eps = Period(checked_period("every", every)), setting("eps", eps, 0)
    b1, b2 = checked_decay("b1", b1), checked_decay("b2", b2)
    adam = optax.scale_by_adam(b1, b2, eps)

    def init(params: PyTree) -> AccumAdamState:
        return AccumAdamState(new_count(), *(wide_zeros(params) for _ in range(3)))

    def update(grads: PyTree, state: AccumAdamState, params: PyTree = None) -> tuple[PyTree, Any]:
        moments = optax.ScaleByAdamState(period.rounds(state.count), state.mu, state.nu)
        step, _ = adam.update(widen(grads), moments)
        total = optax.tree.add(state.total, widen(grads))
        _, new = adam.update(optax.tree.scale(1 / period.steps, total), moments)
        kept = select(
            period.due(state.count),
            (new.mu, new.nu, wide_zeros(total)),
            (state.mu, state.nu, total),
        )
        return cast_like(step, grads), AccumAdamState(optax.safe_increment(state.count), *kept)

    tx = optax.chain(
        optax.GradientTransformation(init, update),
        optax.add_decayed_weights(setting("weight_decay", weight_decay, 0)),
        optax.scale_by_learning_rate(rate),
    )
    settings = {"every": every, "b1": b1, "b2": b2, "eps": eps, "weight_decay": weight_decay}
    return pickled_as(functools.partial(accum_adam, learning_rate, **settings), tx)
