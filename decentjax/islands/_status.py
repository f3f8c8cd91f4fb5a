"""The figures of a run and of its islands, from the last rounds' commits."""

import collections
import time
from typing import Any

from decentjax.islands._keeper import RECENT
from decentjax.islands._log import MISSED_BEATS, SLOWEST_BEAT, Entry, Listing, Log
from decentjax.islands._reader import kept_steps, open_run
from decentjax.islands._records import Marker, name_of
from decentjax.islands._store import DamageError
from decentjax.islands._threads import side_by_side


def status(place: Any, *, waits: bool = True) -> dict[str, Any]:
    """JSON data. Unless it `waits` for a heartbeat, islands that all died at once seem alive."""
    log = open_run(place)
    listing, has_stopped = _with_heartbeat(log) if waits else (log.listing(), False)
    reads = side_by_side(log.read, entries := listing.of("commit")[-RECENT:])
    commits = {
        entry.number: read.result()
        for entry, read in zip(entries, reads, strict=True)
        if not isinstance(read.exception(), DamageError)
    }
    offers: dict[str, dict[int, Marker]] = collections.defaultdict(dict)
    weights: dict[str, float] = collections.defaultdict(float)
    for round_, commit in commits.items():
        for name, weight in _weights_in_effect(commit["markers"]).items():
            weights[name] += weight
        for marker in commit["markers"]:
            offers[name_of(marker["island"])][round_] = marker
    markers = [marker for own in offers.values() for marker in own.values()]
    total, kept = sum(weights.values()), sorted(kept_steps(log, listing))
    live = set() if has_stopped else listing.live()
    plan = [log.run, *commits.values()][-1].get("plan", log.run["plan"])
    return {
        "round": listing.head,
        "step": max(
            [log.run["start"]["step"], *kept, *(m["step"] for m in markers if m["accepted"])]
        ),
        "plan": {"every": plan["every"], "compressor": plan["compressor"]}
        | {"fragments": len(log.run["fragments"]), "since_round": plan["round"]},
        "recent_rounds": len(commits),
        "kept_steps": kept,
        "islands": [
            {"name": name, "state": _state(entry, live)}
            | {"share": weights[name] / total if total else 0.0}
            | _figures(offers[name], listing.head)
            for name, entry in sorted(listing.members().items())
        ],
    }


def _with_heartbeat(log: Log) -> tuple[Listing, bool]:
    """A listing in which the store's clock is known, since an island has just written to it.

    Also returns whether none did. The reader's own clock may be hours off the store's.
    """
    first, end = log.listing(), time.monotonic() + MISSED_BEATS * SLOWEST_BEAT
    while (listing := log.listing()).live() and listing.stamps == first.stamps:
        if time.monotonic() > end:
            return listing, True
        time.sleep(0.5)
    return listing, False


def _state(entry: Entry, live: set[str]) -> str:
    if entry.kind == "alive":
        return "alive" if entry.island in live else "silent"
    return "finished" if entry.kind == "done" else "left"


def _weights_in_effect(markers: list[Marker]) -> dict[str, float]:
    """A round's weight, divided by how many steps' worth of the movement came from each island."""
    moved = {name_of(marker["island"]): marker["factor"] * marker["steps"] for marker in markers}
    weight = sum(marker["weight"] for marker in markers if marker["factor"])
    return {name: weight * x / sum(moved.values()) for name, x in moved.items() if x}


def _figures(offers: dict[int, Marker], head: int) -> dict[str, Any]:
    markers = list(offers.values())
    last = markers[-1]["figures"] if markers else {}
    counted = [round_ for round_, marker in offers.items() if marker["accepted"]]
    return {
        "loss": last.get("loss"),
        "tokens_per_second": last.get("weight_a_second"),
        "bytes_sent": last.get("sent"),
        "bytes_received": last.get("received"),
        "link_bits_per_second": 8 * last["link"] if last.get("link") else None,
        "link_is_lower_bound": not last.get("is_link_full"),
        "lag": head - 1 - counted[-1] if counted else None,
        "clipped": sum(0 < marker["accepted"] < 1 or "claimed" in marker for marker in markers),
        "refused": sum(not marker["accepted"] for marker in markers),
        "dropped_steps": last.get("dropped_steps", 0),
    }
