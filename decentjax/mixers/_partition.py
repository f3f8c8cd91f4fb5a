"""Another mixer for each part of a tree."""

import dataclasses
import functools
from collections.abc import Hashable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from decentjax._trees import PyTree, Together, wide_zeros
from decentjax.compression import Compressor
from decentjax.mixers._mixer import Mixer, Route, Traits, checked_mixer
from decentjax.mixers._round import Mixed, Round


def label_leaves(labels: Any, tree: PyTree) -> list[Hashable]:
    """A label for each leaf. `labels` is a prefix of the tree, or a function that gives one."""
    if not jax.tree.leaves(tree):
        return []
    if not isinstance(tree, Together):
        prefix = labels(tree) if callable(labels) else labels
        try:
            return jax.tree.leaves(jax.tree.broadcast(prefix, tree))
        except ValueError as error:
            if type(tree) not in (tuple, list):  # Else it may be several trees that travel as one.
                raise ValueError(f"The labels don't fit the tree: {error}") from None
    return [label for part in tree for label in label_leaves(labels, part)]


def only(tree: PyTree, labels: list[Hashable], wanted: Hashable) -> PyTree:
    """`tree` with None for the leaves of other labels."""
    leaves, structure = jax.tree.flatten(tree)
    pairs = zip(leaves, labels, strict=True)
    return jax.tree.unflatten(
        structure, [leaf if label == wanted else None for leaf, label in pairs]
    )


def merged(tree: PyTree, labels: list[Hashable], parts: Mapping[Any, PyTree]) -> PyTree:
    """`tree` with the leaves of each label taken from its part, which is as `only` gives it."""
    leaves, structure = jax.tree.flatten(tree)
    new = {label: iter(jax.tree.leaves(part)) for label, part in parts.items()}
    pairs = zip(leaves, labels, strict=True)
    return jax.tree.unflatten(
        structure, [next(new[label]) if label in new else x for x, label in pairs]
    )


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Partition(Mixer):
    mixers: dict[Any, Mixer | None]
    labels: Any

    def __repr__(self) -> str:
        return f"partition({self.mixers!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return partition, (self.mixers, self.labels)

    @property
    def _used(self) -> dict[Any, Mixer]:
        return {label: mixer for label, mixer in self.mixers.items() if mixer is not None}

    @property
    def traits(self) -> Traits:
        parts = [Traits(), *(mixer.traits for mixer in self._used.values())]
        periods, keeps_mean = [p.every for p in parts], [p.keeps_mean for p in parts]
        longest: Any = max if all(isinstance(p, int) for p in periods) else jnp.maximum
        return Traits(
            keeps_mean=False not in keeps_mean and (None if None in keeps_mean else True),
            symmetric=all(p.symmetric for p in parts),
            exact=all(p.exact for p in parts),
            keeps_agreement=all(p.keeps_agreement for p in parts),
            static=all(p.static for p in parts),
            fidelity=min(p.fidelity for p in parts),
            equalizes=any(p.equalizes for p in parts),
            every=None if any(p is None for p in periods) else functools.reduce(longest, periods),
            delay=max(p.delay for p in parts),
            by_leaf=True,
            topologies=tuple(graph for p in parts for graph in p.topologies),
            unstated=frozenset(name for p in parts for name in p.unstated),
        )

    def _labels(self, tree: PyTree) -> list[Hashable]:
        labels = label_leaves(self.labels, tree)
        for label in labels:
            if label not in self.mixers:
                raise ValueError(
                    f"partition has no mixer for the label {label!r}, only for "
                    f"{list(self.mixers)}. Give it None to keep those leaves local."
                )
        return labels

    def memory(self, tree: PyTree) -> dict[Any, Any]:
        labels = self._labels(tree)
        return {label: m.memory(only(tree, labels, label)) for label, m in self._used.items()}

    def mix(self, tree: PyTree, memory: Any, round_: Round) -> tuple[Mixed, Any]:
        labels, parts, new = self._labels(tree), {}, {}
        for label, mixer in self._used.items():
            near = None if round_.near is None else only(round_.near, labels, label)
            mixed, new[label] = mixer.mix(
                only(tree, labels, label), memory[label], round_._replace(near=near)
            )
            parts[label] = round_.wanted(mixed)
        local = tree if round_.wants_value else wide_zeros(tree)
        return round_.mixed(tree, merged(local, labels, parts)), new

    def merges(self, number: Any, memory: Any) -> Any:
        dues = (mixer.merges(number, memory[label]) for label, mixer in self._used.items())
        return functools.reduce(jnp.logical_or, dues, False)  # type: ignore[arg-type]

    def compressed(self, compressor: Compressor, consensus_rate: Any) -> Mixer:
        new = {
            label: mixer.compressed(compressor, consensus_rate)
            for label, mixer in self._used.items()
        }
        return Partition(self.mixers | new, self.labels)

    def routes(self, params: PyTree, workers: int, number: Any) -> list[Route] | None:
        labels, routes = self._labels(params), []
        for label, mixer in self._used.items():
            if label not in labels:
                continue
            part = only(params, labels, label)
            if (own := mixer.routes(part, workers, number)) is None:
                return None
            paths = frozenset(path for path, _ in jax.tree.leaves_with_path(part))
            routes += [r._replace(paths=paths) if r.paths is None else r for r in own]
        return routes


def partition(mixers: Mapping[Any, Mixer | None], labels: Any) -> Mixer:
    """A mixer for each label, as `optax.partition` has an optimizer.

    Args:
      mixers: for each label its mixer, or None to keep those leaves local and send nothing.
      labels: a tree of labels that is a prefix of the parameters, or a function of the parameters
        that gives one. A tree of labels also applies to each member of a tuple of such trees.

    Returns:
      A mixer.

    >>> labels = {"body": "shared", "head": "own"}
    >>> mixer = dj.mixers.partition({"shared": dj.mixers.mean(), "own": None}, labels)
    >>> tree = {"body": jnp.array([0.0, 2.0]), "head": jnp.array([0.0, 2.0])}
    >>> mixed = dj.Workers(2).map(lambda x: mixer(x, mixer.init(x))[0])(tree)
    >>> mixed["body"].tolist(), mixed["head"].tolist()
    ([1.0, 1.0], [0.0, 2.0])
    """
    if not isinstance(mixers, Mapping):
        raise TypeError(f"mixers must be a dict of a mixer or None for each label, got {mixers!r}.")
    return Partition(
        {k: None if m is None else checked_mixer(m) for k, m in mixers.items()}, labels
    )
