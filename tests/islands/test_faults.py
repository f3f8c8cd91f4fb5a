"""Islands and stores that fail, in each of the ways that other libraries have met."""

import contextlib
import dataclasses
import os
import threading
import time

import numpy as np
import optax
import pytest

import decentjax as dj
from decentjax.islands import _follower, _keeper, _rounds, _snapshots
from decentjax.islands._log import Entry
from decentjax.islands._outer import Part
from tests.islands.helpers import Link, Walker, counted, damage, lockstep, log_of, together, until

MOMENTUM = optax.sgd(1.0, 0.5)


def test_a_dead_island_costs_one_grace_period_and_no_step(url):
    with Walker(url, "a", every=1, grace=2) as a, Walker(url, "b", every=1, grace=2) as b:
        together(lambda: a.walk(1).reach(1), lambda: b.walk(1).reach(1))
        b.die()
        times = [time.monotonic()]
        for wait in (lambda: a.walk(3), lambda: a.reach(2), lambda: a.reach(3)):
            wait()
            times.append(time.monotonic())
        steps, first, second = np.diff(times)
        assert steps < 1 and second < 1.5 and 2 < steps + first < 4
        assert a.finish().value == 4


def test_a_heartbeat_is_not_progress(url):
    with Walker(url, "a", every=1, delay=0, grace=1) as a, Walker(url, "idle"):
        a.walk(1)
        began = time.monotonic()
        a.walk(3)
        assert time.monotonic() - began < 2.5


def test_the_grace_period_fits_the_slowest_island(url, monkeypatch):
    monkeypatch.setattr(_rounds, "_LEAST_GRACE", 0.1)
    link = Link(url)
    link.before = lambda method, key: time.sleep(0.5 * ("delta" in key and method == "put"))
    with Walker(url, "a", every=5, grace=None) as a, Walker(link, "slow", every=5) as slow:
        while a.replica.round < 60 and len(a.replica.position.members) < 2:
            a.walk(1), slow.walk(1), time.sleep(0.05)
        assert len(a.replica.position.members) == 2


def test_a_round_waits_past_its_grace_for_an_island_that_is_uploading(url):
    link = Link(url)
    link.before = lambda method, key: time.sleep(4 * (method == "put" and "delta" in key))
    settings = {"every": 1, "delay": 0, "grace": 1.8}
    with Walker(url, "a", **settings) as a, Walker(link, "slow", **settings) as slow:
        lockstep(a, slow)
    assert counted(url, 0) == {"a": 1, "slow": 1}


def test_a_joiner_that_replays_more_slowly_than_rounds_close_is_waited_for(url):
    link, stop = Link(url), threading.Event()
    link.before = lambda method, key: time.sleep(0.1 * ("delta" in key))

    def hurry():
        while not stop.is_set():
            a.walk(1), time.sleep(0.01)

    def join():
        until(lambda: a.replica.round > 5)
        try:
            with Walker(link, "slow", every=1) as slow:
                until(lambda: len(slow.walk(1).replica.position.members) == 2)
        finally:
            stop.set()

    with Walker(url, "a", every=1) as a:
        together(hurry, join)


def test_a_commit_whose_answer_was_lost_counts_once(url):
    def lose(method, key):
        if method == "put" and "commit" in key:
            raise TimeoutError("no answer")

    link = Link(url)
    link.after = lose
    with Walker(link, "a", every=2, delay=0, outer=MOMENTUM) as a:
        assert a.walk(4).value == 2 + (2 + 1)


def test_a_store_that_holds_the_losers_of_a_race_costs_them_no_round(url):
    def is_commit(method, key):
        return method == "put" and "commit" in key

    held, go, link = threading.Event(), threading.Event(), Link(url)
    link.before = lambda method, key: (
        method == "put" and "commit" in key and (held.set(), go.wait(60))
    )
    slow = Link(url)  # So that b is sure to enter the race.
    slow.before = lambda *call: is_commit(*call) and held.wait(60)
    settings = {"every": 1, "delay": 0, "grace": 5}
    with Walker(slow, "a", **settings) as a, Walker(link, "b", **settings) as b:
        together(lambda: (a.walk(6), go.set()), lambda: b.walk(6))
        assert held.wait(60) and [counted(url, r) for r in range(6)] == [{"a": 1, "b": 1}] * 6


def test_a_commit_that_is_refused_is_tried_again(url, caplog):
    def refuse(method, key):
        if method == "put" and "commit" in key and "Training goes on" not in caplog.text:
            time.sleep(0.3)
            raise ConnectionError("too many requests")

    link = Link(url)
    link.before = refuse
    with Walker(link, "a", every=1, delay=0) as a:
        assert a.walk(2).value == 2 and "too many requests" in caplog.text


def test_steps_go_on_while_the_store_is_away_and_none_is_lost(url, caplog):
    with Walker(link := Link(url), "a", every=2) as a:
        link.is_cut = True
        assert a.walk(50).value == 50
        until(lambda: "Training goes on" in caplog.text)
        link.is_cut = False
        assert a.finish().value == dj.load(url)["w"][0] == 50


def test_finish_gives_up_on_a_store_that_stays_away(url, monkeypatch):
    monkeypatch.setattr("decentjax.islands._pace._PATIENCE", 0.3)
    with Walker(link := Link(url), "a") as a, pytest.raises(TimeoutError, match="link is cut"):
        link.is_cut = True
        a.walk(1).finish()


def test_a_stalled_island_can_not_fork_a_deleted_round(url):
    stalled, go = threading.Event(), threading.Event()
    link = Link(url)
    link.before = lambda method, key: "commit" in key and (stalled.set(), go.wait())
    with Walker(link, "b", 100.0, every=1, grace=0.1) as b:
        b.walk(1), stalled.wait()
        with Walker(url, "a", every=1, delay=0, grace=0.2) as a:
            while Entry("commit", 0) in log_of(url).listing() or not a.replica.round:
                a.walk(1)
            time.sleep(_rounds._FRESH)
            go.set()
            until(lambda: b.replica.checksum == a.replica.checksum)
            assert b.rest().value == a.value


def test_a_joiner_needs_only_the_url_and_counts_from_its_first_step(url):
    with Walker(url, "a", every=3, delay=0, outer=MOMENTUM) as a:
        a.walk(6 * 3 + 1)
        with dj.Island(url, name="b") as b:
            params = b.join({"w": np.ones(3)})
            assert (params["w"][0], b.steps) == (a.value - 1, 18)  # Without a's step since.
            for _ in range(3):
                params = b.step({"w": params["w"] + 1})
            until(lambda: a.island._rounds.mailbox.called == 6)
            assert a.walk(2).value == pytest.approx(sum(3 * (2 - 0.5**k) for k in range(7)))
            assert counted(url, 6) == {"a": 3, "b": 3}


def test_a_joiner_takes_the_fragment_from_the_round(url):
    start = {"w": np.zeros(3), "v": np.zeros(2)}
    settings = {"every": 2, "fragments": 2, "delay": 0}
    with Walker(url, "a", 1.0, start, **settings) as a:
        a.walk(1).finish()
    with Walker(url, "a", 1.0, start, **settings) as a:
        a.walk(1)
    with Walker(url, "b", 1.0, start, **settings) as b:
        assert (b.replica.round, b.value, b.params["v"][0]) == (3, 2, 1)
        assert b.walk(1).replica.parts[1].params[0][0] == 2


def test_a_run_whose_islands_all_died_goes_on_as_if_they_had_not(url):
    settings = {"every": 2, "delay": 0, "outer": MOMENTUM, "grace": 1}
    with Walker(url, "a", **settings) as a:
        seed = a.walk(14).island.seed
        a.die()
    with Walker(url, "a", **settings) as a:
        assert a.island.seed != seed
        assert a.walk(6).value == pytest.approx(sum(2 * (2 - 0.5**k) for k in range(10)))


@pytest.fixture
def frequent_snapshots(monkeypatch):
    monkeypatch.setattr(_keeper, "_LEAST_ROUNDS", 4)


def test_the_store_stays_bounded_and_keeps_older_models(url, frequent_snapshots):
    with Walker(url, "a", every=1, delay=0) as a:
        for _ in range(80):
            a.walk(1), time.sleep(0.01)
        a.finish()
    log = log_of(url)
    assert len(log.listing().stamps) < 50 and len(log.store.stamps("islands-data")) < 30
    start, older, *_, newest = log.listing().snapshots
    assert (start, newest) == (0, 80) and older <= 60
    assert [dj.load(url, step=step)["w"][0] for step in (0, older, 80)] == [0, older, 80]
    with pytest.raises(FileNotFoundError, match=rf"steps \[0, {older}, .*, 80\]"):
        dj.load(url, step=81)


def test_the_older_model_is_always_from_well_before_the_newest():
    kept = [0]
    for newest in range(1, 2000):
        kept = _keeper.kept_snapshots([*kept, newest], 2)
        assert len(kept) <= 5 and kept[0] == 0
        assert newest < 32 or newest / 2 <= kept[1] <= newest * 3 / 4
        kept = _keeper.kept_snapshots(kept, 1)


def test_deletion_waits_for_a_slow_download(url, frequent_snapshots):
    reading, go = threading.Event(), threading.Event()
    link = Link(url)
    link.before = lambda method, key: "state" in key and (reading.set(), go.wait(60))

    def go_on():
        reading.wait(60)
        while max(log_of(url).listing().snapshots) < 24:
            a.walk(1)
        floor = log_of(url).listing().floor
        go.set()
        return floor

    with Walker(url, "a", every=1, delay=0) as a:
        until(lambda: a.walk(1) and log_of(url).listing().floor)
        b, floor = together(lambda: Walker(link, "b"), go_on)
        with b:
            assert b.value == a.value and floor < 16


@pytest.mark.parametrize("fault", ["bits", "size", "nan", "weight", "run", "compressor"])
def test_a_bad_delta_is_never_listed(url, fault, caplog):
    with Walker(url, "a", every=1, delay=0, grace=0.2) as a:
        log, values = log_of(url), np.full(3 + (fault == "size"), 9, "f")
        data = (values * np.nan if fault == "nan" else values).tobytes()
        marker = {"island": "1.b", "step": 1, "steps": 1, "seconds": 0.0, "norm": 1.0}
        marker |= {"base": a.replica.checksum, "statistics": {}, "figures": {}}
        marker["compressor"] = "exit(code=1)" if fault == "compressor" else "None"
        marker["checksum"] = log.write_data(0, "delta.1.b", data)
        if fault == "bits":
            damage(url, "islands-data/0.delta.1.b")
        log.run["run"] += "x" * (fault == "run")
        log.write(Entry("marker", 0, "1.b"), weight=-1.0 if fault == "weight" else 1.0, **marker)
        assert a.walk(1).value == 1
    assert counted(url, 0) == {"a": 1} and "goes without a delta" in caplog.text


def test_an_island_that_diverges_stops_and_harms_nobody(url):
    with Walker(url, "a", every=1, delay=0) as a, pytest.raises(FloatingPointError, match="step 3"):
        a.walk(2).stride = np.nan
        a.walk(1)
    assert dj.load(url)["w"][0] == 2


def test_an_outer_step_that_overflows_is_left_out(url):
    with Walker(url, "a", 3e38, every=1, delay=0, outer=optax.sgd(10.0)) as a:
        assert a.walk(1).value == 0


@pytest.mark.parametrize("key", ["islands-data/1.delta.1.a", "islands-log/000000000001.commit"])
def test_a_joiner_that_meets_a_corrupt_round_is_helped_by_a_snapshot(url, key, caplog):
    with Walker(url, "a", every=1, delay=0) as a:
        a.walk(3)
        damage(url, key)
        with pytest.raises(ValueError, match=r"newest model .* fails its checksum.* steps \[0\]"):
            dj.load(url)
        with Walker(url, "b") as b:
            assert b.value == 3 and "fails its checksum" in caplog.text


def test_a_joiner_waits_for_a_live_island_that_is_slow_to_help(url, monkeypatch):
    with Walker(url, "a", every=1, delay=0, grace=0.2) as a:
        a.walk(3)
        damage(url, "islands-data/1.delta.1.a")
        chunks = _snapshots.chunks
        monkeypatch.setattr(_snapshots, "chunks", lambda x: (time.sleep(2), chunks(x))[1])
        with Walker(url, "b", every=1, delay=0, grace=0.2) as b:
            assert b.value == 3


def test_with_nobody_to_help_a_corrupt_delta_is_left_out(url, caplog):
    with Walker(url, "a", every=1, delay=0) as a:
        a.walk(3)
    damage(url, "islands-data/1.delta.1.a")
    with Walker(url, "b", every=1, delay=0, grace=0.2) as b:
        assert b.value == 2 and "no snapshot came" in caplog.text
        b.walk(1).finish()
    assert dj.load(url)["w"][0] == 3


def test_a_corrupt_snapshot_is_replaced_by_the_one_before(url):
    with Walker(url, "a", every=1, delay=0) as a:
        a.walk(3).finish()
    damage(url, "islands-data/3.state.0.1.a")
    with Walker(url, "b", start={"w": np.ones(3)}, grace=0.1) as b:
        assert b.value == dj.load(url)["w"][0] == 3
    damage(url, "islands-log/snapshot.0")
    with pytest.raises(ValueError, match="No snapshot"):
        Walker(url, "c", start={"w": np.ones(3)}, grace=0.1)


def test_an_island_whose_state_went_wrong_is_outvoted_and_reloads(url):
    with contextlib.ExitStack() as stack:
        a, b, c = (stack.enter_context(Walker(url, name, every=1, delay=0)) for name in "abc")
        lockstep(a, b, c)
        rounds = c.island._rounds
        wrong = dataclasses.replace(c.replica, parts=[Part.of([np.full(3, 50, "f")], [])])
        rounds.mailbox.replica = rounds._follower.ballot.replica = wrong
        lockstep(a, b, c)
        assert counted(url, 1) == {"a": 1, "b": 1}
        assert a.value == b.value == c.value == 2


@pytest.mark.parametrize("rewritten", [False, True])
def test_a_store_that_lost_rounds_is_refused(url, monkeypatch, rewritten):
    monkeypatch.setattr(_follower, "_STARTING", 0.3)
    with Walker(link := Link(url), "a", every=1, delay=0) as a:
        a.walk(3)
        link.is_cut = True
        log_of(url).delete([Entry("commit", 2)])
        if rewritten:
            with Walker(url, "b", 5.0, every=1, delay=0, grace=0.1) as b:
                b.walk(4)
        link.is_cut = False
        with pytest.raises(RuntimeError, match="lost the run's history"):
            a.walk(1)


def test_an_island_whose_name_was_taken_stops(url):
    with Walker(link := Link(url), "a", every=1, delay=0, grace=1) as old:
        link.is_cut = True
        with Walker(url, "a"), pytest.raises(RuntimeError, match="another took its name"):
            link.is_cut = False
            old.walk(1)


def test_a_folder_syncs_each_object_before_its_name_shows(tmp_path, monkeypatch):
    synced, fsync = set(), os.fsync
    monkeypatch.setattr(os, "fsync", lambda fd: (fsync(fd), synced.add(os.fstat(fd).st_ino)))
    Walker(tmp_path, "a", every=1, delay=0).walk(40).finish()
    folders = [tmp_path, *tmp_path.glob("islands-*")]
    for path in tmp_path.rglob("*"):
        if path.is_file() and path.stat().st_ino not in synced:
            path.write_bytes(b"")  # What a power cut may leave.
    assert {folder.stat().st_ino for folder in folders} <= synced
    assert dj.load(tmp_path)["w"][0] == 40
    assert Walker(tmp_path, "a", start={"w": np.ones(3)}).walk(1).finish().value == 41
