"""The skeleton of a rule: all but the paper's lines."""

from collections.abc import Callable, Mapping
from typing import Any

import optax

from decentjax._trees import PyTree, displacement, new_count, widen
from decentjax.collectives import WORKERS, Axis, AxisName
from decentjax.mixers import Mixed, Mixer, Needs, Round, as_mixer, move
from decentjax.topology import Topology
from decentjax.transforms._sharing import require_route, sharing
from decentjax.transforms._transformation import Body, Transformation, transformation


class Mix:
    """One step's round of a rule's mixer. It carries the round's number and the mixer's memory."""

    def __init__(self, mixer: Mixer, memory: Any, round_: Round) -> None:
        self._mixer, self._round = mixer, round_
        self.memory, self.calls = memory, 0

    def __call__(self, tree: PyTree, *, overlaps_backward: bool = False) -> Mixed:
        return self._move(tree, overlaps_backward=overlaps_backward)

    def shift(self, tree: PyTree) -> PyTree:
        """For a rule that adds up its shifts. These sum to zero as closely as floats can."""
        mixed, self.memory = self._mixer.mix(tree, self.memory, self._round)
        self.calls += 1
        return mixed.shift

    def after(self, params: PyTree, step: PyTree) -> PyTree:
        """The update that leads to the mix of `params + step`."""
        mixed = self._move(optax.apply_updates(as_sent(self._mixer, params), step), start=params)
        if self._mixer.traits.equalizes:
            return displacement(params, mixed.value)
        return optax.tree.add(widen(step), mixed.shift)

    def _move(self, tree: PyTree, **told: Any) -> Mixed:
        mixed, self.memory = move(self._mixer, tree, self.memory, self._round._replace(**told))
        self.calls += 1
        return mixed


def as_sent(mixer: Mixer, params: PyTree) -> PyTree:
    """Parameters travel in their own dtypes, unless a compressor picks the bits."""
    return params if mixer.traits.exact else widen(params)


def rule(
    name: str,
    mixer: Mixer | Topology,
    state_type: Any,
    init: Callable[[PyTree], Mapping[str, Any]],
    update: Callable[..., tuple[PyTree, Any]],
    *,
    needs: Needs | None = Needs(),  # noqa: B008
    sends: Callable[[PyTree, Any], PyTree] = lambda params, state: params,
    ends_on_mix: bool = False,
    needs_params: bool = True,
    axis_name: AxisName = WORKERS,
) -> Transformation:
    """Make an update rule into a transformation, as the built-in rules are made.

    This checks the mixer, counts the steps, keeps the mixer's memory, gives the updates and the
    state their dtypes, and refuses a gradient that `shard_map` has already summed. It also shares
    the second moments of an optimizer in the state, as `share_state` describes.

    Args:
      name: for errors and warnings.
      mixer: a mixer, or a topology to gossip on.
      state_type: a named tuple of the rule's own fields, and of `count` and `mixer`.
      init: `init(params)` gives a dict of the rule's own fields. It uses no collective.
      update: `update(grads, state, params, mix, **extra)` gives the updates and the new state. It
        makes one round: `mix(tree)` gives a `dj.mixers.Mixed`, `mix.shift(tree)` only the shift,
        and `mix.after(params, step)` the update that leads to the mix of `params + step`.
      needs: what the rule asks of the mixer's traits. None checks nothing.
      sends: `sends(params, state)` gives a tree like the one that is mixed; by default `params`.
      ends_on_mix: whether the updates lead to the mixed tree itself. After a mean they are then at
        least float32, since narrower ones would miss it.
      needs_params: whether to refuse an `update` without the parameters.
      axis_name: the worker axis.

    Returns:
      A transformation.

    >>> import collections
    >>> State = collections.namedtuple("State", "count mixer")
    >>> def update(grads, state, params, mix, **extra):
    ...     return optax.tree.sub(mix(params).shift, grads), state
    >>> tx = dj.rule("descent", dj.topology.ring(2), State, lambda params: {}, update)
    >>> step = dj.Workers(2).map(lambda x, g: x + tx.update(g, tx.init(x), x)[0])
    >>> step(jnp.array([0.0, 4.0]), jnp.array([1.0, 1.0])).tolist()
    [1.0, 1.0]
    """
    mixer = as_mixer(mixer)
    if not {"count", "mixer"} <= set(getattr(state_type, "_fields", ())):
        raise TypeError(f"The state of {name} must be a named tuple with count and mixer.")
    if needs is not None:
        needs.check(name, mixer)
    adds_up_shifts = needs is not None and (needs.keeps_mean or needs.pushes)
    # Behind a tracker, all optimizers see the same gradient.
    shares = not hasattr(state_type, "corrects_gradients")

    def first_state(params: PyTree) -> Any:
        state = state_type(**{"count": new_count(), "mixer": None, **init(params)})
        if shares:
            require_route(name, state, params, mixer)
        return state._replace(mixer=mixer.memory(sends(params, state)))

    def step(grads: PyTree, state: Any, params: PyTree, axis: Axis, extra: Any) -> Any:
        round_ = Round.of(state.count, axis, extra)
        if adds_up_shifts and round_.active is not None and not mixer.traits.symmetric:
            raise ValueError(
                f"{name} needs the workers' mean kept, which mix_active does only on a symmetric "
                f"graph, and {mixer!r} is not one. Use one such as ring(n) or base_graph(n)."
            )
        mix, own = Mix(mixer, state.mixer, round_), state._replace(mixer=None)
        share = sharing(own if shares and params is not None else None, params, mixer, round_)
        updates, new = update(grads, state, params, mix, **extra)
        if mix.calls != 1:
            raise ValueError(
                f"{name} must mix once a step, and mixed {mix.calls} times. Pass all that it "
                "sends as one tuple, and use dj.mixers.every to mix more rarely."
            )
        new = share(new._replace(mixer=None))
        return updates, new._replace(count=optax.safe_increment(state.count), mixer=mix.memory)

    body = Body(first_state, step, ends_on_mix and mixer.traits.equalizes)
    return transformation(name, body, axis_name, needs_params=needs_params)
