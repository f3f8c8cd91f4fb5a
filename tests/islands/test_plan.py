"""The plan that a run takes with no settings."""

import time

import jax
import numpy as np
import pytest

import decentjax as dj
from decentjax.islands import _by_rows, status
from decentjax.islands._compressors import name_of_compressor
from decentjax.islands._outer import Fragment
from decentjax.islands._policy import Policy, default_fragments
from tests.islands.helpers import Link, together, until

FRAGMENTS = [Fragment([jax.ShapeDtypeStruct((1024, 1024), np.float32)])]
#: What `blockwise(4)` every 100 steps sends in a step.
BUCKET_BYTES = 2**20 * 36 / 64 / 100


def island(step_seconds=1.0, round_seconds=0.5, link=None):
    figures = {"step_seconds": step_seconds, "round_seconds": round_seconds}
    return {"figures": figures | {"link": link, "is_link_full": link is not None}}


def bytes_a_step(plan):
    return FRAGMENTS[0].delta_bytes(plan["compressor"]) / plan["every"]


def fitted(markers, given=None, is_bucket=False):
    policy = Policy(FRAGMENTS, given or {}, is_bucket)
    plan = policy.next_plan(policy.plan()[0] | {"round": 0}, 10, markers)
    return plan.get("next", plan)


@pytest.mark.parametrize("round_seconds", [0.1, 7, 60, 900])
def test_a_round_fits_its_period_and_a_bucket_its_bytes(round_seconds):
    plan = fitted([island(), island(3.0, round_seconds)], is_bucket=True)
    assert round_seconds <= plan["every"] <= max(1.3 * round_seconds, 4)
    assert bytes_a_step(plan) <= BUCKET_BYTES


@pytest.mark.parametrize("islands", [2, 8])
@pytest.mark.parametrize("link", [1e3, 1e4, 1e5])
def test_the_slowest_link_carries_all_deltas_in_half_of_the_time(islands, link):
    plan = fitted([island(link=1e9)] * (islands - 1) + [island(link=link)])
    assert link / 4 < islands * bytes_a_step(plan) <= link / 2


def test_what_is_given_is_kept_and_the_policy_chooses_the_rest():
    slow = [island(link=2e4), island()]
    plan = fitted(slow, {"every": 50})
    assert plan["every"] == 50 and 2 * bytes_a_step(plan) <= 1e4
    plan = fitted(slow, {"compressor": "None"})
    assert plan["compressor"] == "None" and plan["every"] == 100


def test_the_plan_changes_rarely():
    rng, policy, changes = np.random.default_rng(0), Policy(FRAGMENTS, {}, False), 0
    plan = policy.plan()[0] | {"round": 0}
    for round_ in range(500):
        noise = rng.uniform(0.8, 1.25, 2)
        new = policy.next_plan(plan, round_, [island(1, 20 * noise[0], 1e5 * noise[1])] * 2)
        new = new["next"] | {"round": round_} if "next" in new else new
        plan, changes = new, changes + (new != plan)
    assert 1 <= changes <= 3
    plan = policy.next_plan(plan, 505, [island(1, 200)])
    assert plan.get("next", plan)["every"] == 250


def test_a_new_compressor_holds_once_all_islands_have_compiled_it():
    policy, slow, ready = Policy(FRAGMENTS, {}, False), island(link=1e4), island(link=1e4)
    plan = policy.next_plan(policy.plan()[0] | {"round": 0}, 10, [slow, slow])
    ready["figures"]["compiled"] = plan["next"]["compressor"]
    assert plan["round"] == 0 and policy.next_plan(plan, 11, [ready, slow]) == plan
    assert policy.next_plan(plan, 12, [ready, ready]) == plan["next"] | {"round": 13}


def test_a_large_model_has_more_fragments():
    assert [default_fragments(4 * n, None) for n in (10**6, 3 * 10**7, 7 * 10**9)] == [1, 3, 8]


def test_all_islands_change_to_a_plan_for_the_slow_one_at_one_round(url):
    link = Link(url)
    link.before = lambda *_: time.sleep(0.03)

    def train(store, name):
        with dj.Island(store, name=name) as island:
            params = [island.join(np.zeros(4096, "f"))]

            def step():
                params[0] = island.step(params[0] + 1)
                plan, round_ = (position := island._rounds.replica.position).plan, position.round
                return plan if 0 < plan["round"] < round_ else None

            until(step)
            return step(), island.finish(params[0])

    (first, _), (second, _) = together(lambda: train(url, "a"), lambda: train(link, "b"))
    assert first == second and first["every"] > 8
    assert status(url)["plan"]["every"] == first["every"]


@pytest.mark.parametrize(
    "compressor", [dj.compression.blockwise(4, 256), dj.compression.block_max(5)]
)
def test_by_rows_each_leaf_is_encoded_as_its_own_padded_blocks(compressor, monkeypatch):
    monkeypatch.setattr(_by_rows, "_ENTRIES", 1024)
    rng, shapes = np.random.default_rng(0), [(), (0, 3), (70,), (33, 50), (1100,)]
    leaves = [np.float32(10.0 ** (3 * i) * rng.normal(size=x)) for i, x in enumerate(shapes)]
    fragment = Fragment([jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes])
    name = name_of_compressor(compressor) + _by_rows.BY_ROWS
    data = fragment.encode(name, leaves, 0)
    assert len(data) == sum(_by_rows.bytes_by_rows(compressor, x) for x in fragment.leaves)
    for leaf, found in zip(leaves, fragment.decode(name, data), strict=True):
        width = 256 if leaf.size > 1024 else 32
        blocks = np.pad(leaf.ravel(), (0, -leaf.size % width)).reshape(-1, width)
        expected = compressor.decode_blocks(compressor.encode_blocks(blocks), width)
        np.testing.assert_allclose(found.ravel(), expected.ravel()[: leaf.size], rtol=1e-6)
