"""Which devices the workers get, and in which order."""

import collections
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import numpy as np

Point = tuple[int, ...]


def choose_devices(n: int | None, devices: Sequence[Any] | None) -> list[Any]:
    """The most devices that divide `n`, as many from each process, with a process's adjacent.

    Processes come in order, and their devices as given. But TPUs that are given in no order of the
    caller's own, so by id, are arranged in a physical ring.
    """
    given = jax.devices() if devices is None else list(np.ravel(np.array(devices, object)))
    by_process = _grouped(given, lambda device: device.process_index)
    if not by_process:
        raise ValueError("devices is empty; leave it out to use all devices.")
    processes, most = len(by_process), min(map(len, by_process))
    if n is not None and n % processes:
        raise ValueError(
            f"{n} workers can't be spread evenly over {processes} processes. "
            f"Use a multiple of {processes}."
        )
    each = max(k for k in range(1, most + 1) if n is None or n // processes % k == 0)
    chosen = [device for own in by_process for device in own[:each]]
    if given[0].platform != "tpu":
        return chosen
    if given != sorted(given, key=lambda device: device.id) and given != jax.devices():
        return chosen
    slices = _grouped(chosen, lambda device: getattr(device, "slice_index", 0))
    return [device for one_slice in slices for device in _physical_ring(one_slice)]


def memory_of(device: Any) -> int:
    limit = (device.memory_stats() or {}).get("bytes_limit")
    return limit or os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2


def _grouped(devices: Iterable[Any], key: Callable[[Any], Any]) -> list[list[Any]]:
    groups = collections.defaultdict(list)
    for device in devices:
        groups[key(device)].append(device)
    return [groups[name] for name in sorted(groups)]


def _physical_ring(devices: list[Any]) -> list[Any]:
    """Go round the hosts, and through each host's chips by the path that best meets the next.

    JAX's `create_device_mesh` has rings for a few shapes only, and they split up the hosts.
    """
    hosts = _grouped(devices, lambda device: device.process_index)
    order = _tour([min(tuple(device.coords) for device in host) for host in hosts])
    first = order.index(0)
    paths = [_paths(hosts[index]) for index in order[first:] + order[:first]]
    # For each path through the first host, the fewest hops to the end of each through this one.
    hops = np.where(np.eye(len(paths[0])), 0, np.inf)
    choices = []
    for before, after in zip(paths, paths[1:] + paths[:1], strict=True):
        ends = np.array([path[-1].coords for path in before])
        starts = np.array([path[0].coords for path in after])
        via = hops[:, :, None] + np.abs(ends[:, None] - starts).sum(-1) + list(map(_hops, after))
        hops = via.min(axis=1)
        choices.append(via.argmin(axis=1))
    start = choice = int(hops.diagonal().argmin())
    ring: list[Any] = []
    for options, came_from in zip(reversed(paths), reversed(choices), strict=True):
        choice = came_from[start, choice]
        ring[:0] = options[choice]
    return ring


def _paths(host: list[Any]) -> list[list[Any]]:
    """The host's own ring, opened at each chip, both ways round. A chip's cores stay together."""
    chips = _grouped(host, lambda device: tuple(device.coords))
    ring = [chips[index] for index in _tour([tuple(chip[0].coords) for chip in chips])]
    first = ring.index(chips[0])
    opened = [ring[at:] + ring[:at] for at in np.roll(np.arange(len(ring)), -first)]
    ways = opened + [way[::-1] for way in opened]
    return [[device for chip in way for device in chip] for way in ways]


def _hops(path: list[Any]) -> int:
    return int(np.abs(np.diff([device.coords for device in path], axis=0)).sum())


def _tour(points: list[Point]) -> list[int]:
    """The indices of a grid's points, in an order that steps from neighbour to neighbour.

    It winds to and fro along one axis and returns by the edge that it left free. That closes the
    ring if the axis has an even length and the grid is no mere line.
    """
    axes = [np.unique(values, return_inverse=True)[1] for values in zip(*points, strict=True)]
    along, *others = sorted(axes, key=lambda places: places.max() % 2 == 0)
    across = np.zeros_like(along)
    for places in others:  # Fold the other axes into one winding line.
        across = across * (places.max() + 1) + np.where(across % 2, places.max() - places, places)
    keys = [
        (0, i, -j if i % 2 else j) if j else (1, -i, 0) for i, j in zip(along, across, strict=True)
    ]
    return sorted(range(len(points)), key=keys.__getitem__)
