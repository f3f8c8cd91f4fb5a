"""The order of TPU devices, on stand-ins that have a chip's coordinates."""

import dataclasses
import itertools

import jax
import numpy as np
import pytest

from decentjax.workers._devices import choose_devices


@dataclasses.dataclass(frozen=True)
class Device:
    id: int
    process_index: int
    coords: tuple
    slice_index: int = 0
    platform: str = "tpu"


def pod(shape, host=(2, 2, 1), cores=1, slices=1):
    """Ids run along x first. Hosts get their indices in no physical order."""
    hosts = np.array(shape) // host
    indices = np.random.default_rng(0).permutation(slices * hosts.prod()).reshape(slices, *hosts)
    ids = itertools.count()
    return [
        Device(next(ids), int(indices[s, *(np.array([x, y, z]) // host)]), (x, y, z), s)
        for s, z, y, x, _ in np.ndindex(slices, *shape[::-1], cores)
    ]


def hops(ring):
    places = np.array([device.coords for device in ring])
    return np.abs(places - np.roll(places, 1, axis=0)).sum(axis=1)


def processes(ring):
    return [index for index, _ in itertools.groupby(device.process_index for device in ring)]


@pytest.mark.parametrize(
    ("shape", "host", "cores"),
    [
        ((2, 2, 1), (2, 2, 1), 1),
        ((2, 4, 1), (2, 4, 1), 1),
        ((2, 4, 1), (2, 2, 1), 1),
        ((4, 4, 1), (2, 2, 1), 1),  # A v5e-16.
        ((4, 4, 1), (2, 2, 1), 2),
        ((4, 4, 1), (1, 1, 1), 1),
        ((16, 16, 1), (2, 2, 1), 1),
        ((2, 2, 2), (2, 2, 1), 1),
        ((2, 4, 4), (2, 2, 1), 1),
        ((4, 4, 8), (2, 2, 1), 1),
    ],
)
def test_a_ring_takes_one_hop_a_chip_and_keeps_each_process_together(
    monkeypatch, shape, host, cores
):
    devices = pod(shape, host, cores)
    monkeypatch.setattr(jax, "devices", lambda: devices)
    ring = choose_devices(None, None)
    assert ring == choose_devices(None, devices)
    assert sorted(ring, key=lambda device: device.id) == devices
    assert (hops(ring).sum(), hops(ring).max()) == (np.prod(shape), 1)
    assert sorted(processes(ring)) == list(range(np.prod(shape) // np.prod(host)))
    assert ring[0].process_index == 0


def test_slices_stay_together():
    ring = choose_devices(None, pod((4, 4, 1), slices=2))
    assert [device.slice_index for device in ring] == [0] * 16 + [1] * 16
    assert hops(ring[:16]).sum() == hops(ring[16:]).sum() == 16


@pytest.mark.parametrize("n", [4, 8, 12])
def test_fewer_workers_than_chips_are_spread_over_all_hosts(n):
    ring = choose_devices(n, pod((4, 4, 1)))
    assert len(set(ring)) == n
    assert sorted(processes(ring)) == [0, 1, 2, 3]


def test_the_callers_own_order_and_other_platforms_are_left_alone():
    devices = pod((2, 2, 1))
    assert choose_devices(None, devices[::-1]) == devices[::-1]
    gpus = [dataclasses.replace(device, platform="gpu") for device in devices]
    assert choose_devices(None, gpus) == gpus
