"""A run's description, `islands.json`: make it, and refuse an island that doesn't fit it."""

import dataclasses
import secrets
from typing import Any

import jax.numpy as jnp
import numpy as np

from decentjax._trees import PyTree, nbytes
from decentjax.checkpoint import show
from decentjax.islands._compressors import EXACT, name_of_compressor, needs_code
from decentjax.islands._log import Log
from decentjax.islands._outer import Fragment, Part
from decentjax.islands._outer_settings import describe_outer, is_same_outer, outer_of
from decentjax.islands._pace import first_sends
from decentjax.islands._policy import Policy, default_fragments
from decentjax.mixers import Cut, Fragments, Piece


class _ByPolicy:
    def __repr__(self) -> str:
        return "auto"


#: The default of a setting for which None is a choice.
AUTO: Any = _ByPolicy()


@dataclasses.dataclass(frozen=True)
class Settings:
    """What an island was given."""

    every: int | None
    outer: Any
    compressor: Any
    fragments: Fragments | None
    delay: int | None

    @property
    def compressor_name(self) -> str | None:
        return None if self.compressor is AUTO else name_of_compressor(self.compressor)


def cut_of(run: dict[str, Any]) -> Cut:
    return Cut(
        tuple(
            tuple(Piece(leaf, rows and tuple(rows)) for leaf, rows in pieces)
            for pieces in run["fragments"]
        )
    )


def replay_needs_code(run: dict[str, Any]) -> bool:
    return run["outer"]["sgd"] is None or needs_code(run["plan"]["compressor"])


def cut_for(settings: Settings, like: PyTree, run: dict[str, Any] | None, store: Any) -> Cut:
    given = settings.fragments
    if run is None:
        cut = (given or Fragments(default_fragments(nbytes(like), settings.every))).of(like)
    else:
        cut = cut_of(run)
        if given is not None and cut not in (given.of(like), given.of_whole_leaves(like)):
            _refuse(store, f"other fragments ({len(cut.fragments)} of them)")
    if settings.delay is not None and len(cut.fragments) > (settings.every or np.inf):
        count = len(cut.fragments)
        raise ValueError(f"With a delay, every must be at least the fragments, {count}.")
    return cut


def fragments_for(
    settings: Settings, like: PyTree, cut: Cut, run: dict[str, Any] | None, store: Any
) -> list[Fragment]:
    """A setting that the island wasn't given is the run's."""
    outer, own = (None if x is AUTO else x for x in (settings.outer, settings.compressor))
    if run is not None and settings.outer is AUTO:
        if run["outer"]["sgd"] is None:
            _refuse(store, "an outer optimizer of its own, which the store can't hold")
        outer = outer_of(run["outer"]["sgd"])
    fragments = Fragment.all(like, cut, outer, own)
    if run is None:
        return fragments
    if settings.outer is not AUTO and not is_same_outer(run["outer"], describe_outer(fragments)):
        _refuse(store, "another outer optimizer")
    theirs, ours = run["given"].get("compressor"), settings.compressor_name
    if theirs != ours and ((theirs and ours) or needs_code(theirs or ours or EXACT)):
        _refuse(store, f"another compressor: {theirs or 'the policy chooses it'}, and not {ours}")
    return fragments


def _refuse(store: Any, what: str) -> None:
    raise ValueError(f"The run in {store} has {what}. All its islands need the same.")


def proposal(
    settings: Settings, cut: Cut, fragments: list[Fragment], start: list[Part], log: Log
) -> dict[str, Any]:
    """Without the fields of the model and of the checkpoint that it was resumed from."""
    given = {"every": settings.every, "compressor": settings.compressor_name}
    given = {name: value for name, value in given.items() if value is not None}
    plan, _ = Policy(fragments, given, log.store.is_bucket).plan(settings.delay or 1)
    sends = first_sends(plan["every"], len(fragments), settings.delay)
    return {
        "run": secrets.token_hex(16),
        "fragments": cut.fragments,
        "first": sends.index(min(sends)),
        "outer": describe_outer(fragments),
        "given": given,
        "plan": plan | {"round": 0},
        "start": {"step": 0, "checksums": [part.checksum for part in start]},
    }


def require_same_model(run: dict[str, Any], own: dict[str, Any], store: Any) -> None:
    """`own` is from `Model.describe`. An own loop tells nothing of what else its model has."""
    compared = ["leaves"]
    if run["frozen"] is not None and own["frozen"] is not None:
        compared.append("model_state")
        _require_same_frozen(run["frozen"], own["frozen"], store)
    for part in compared:
        theirs, ours = (
            {tuple(x["path"]): f"{x['dtype']}{x['shape']}" for x in side[part]}
            for side in (run, own)
        )
        _require_same_leaves(theirs, ours, store)
        if list(theirs) != list(ours):
            raise ValueError(f"The run in {store} has the same leaves, but in another order.")


def keeps_local(run: dict[str, Any] | None, path: list[str]) -> bool:
    """A leaf of the model's state that started with an infinity does, even once it is finite."""
    if run is None or any(leaf["path"] == path for leaf in run["model_state"] or ()):
        return False
    return path in (run["local"] or ())


def _require_same_leaves(theirs: dict[Any, str], ours: dict[Any, str], store: Any) -> None:
    for path in (path for path in theirs | ours if theirs.get(path) != ours.get(path)):
        raise ValueError(
            f"The run in {store} is of another model: {show(path)} is "
            f"{theirs.get(path, 'absent')} there and {ours.get(path, 'absent')} here."
        )


def _require_same_frozen(run: list[Any], own: list[Any], store: Any) -> None:
    """Up to rounding, since another JAX may compute the same weights otherwise."""
    theirs, ours = ({tuple(x["path"]): x for x in side} for side in (run, own))
    shapes = ({path: f"frozen{x['shape']}" for path, x in side.items()} for side in (theirs, ours))
    _require_same_leaves(*shapes, store)  # type: ignore[call-arg]
    for path, first in theirs.items():
        dtypes = {jnp.dtype(x["dtype"]) for x in (first, ours[path])}
        narrow = [jnp.finfo(x).eps for x in dtypes if jnp.issubdtype(x, jnp.floating)]
        tolerance = max([1e-3, *(2 * float(eps) for eps in narrow if len(dtypes) > 1)])
        difference = np.abs(np.subtract(first["summary"], ours[path]["summary"])).max()
        if difference > tolerance * first["summary"][0]:
            raise ValueError(
                f"The run in {store} has other frozen weights: {show(path)} differs. All its "
                "islands need the same base model."
            )
