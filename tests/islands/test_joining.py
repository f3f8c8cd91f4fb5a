"""What is refused, and how."""

import errno
import json
import os
import threading
import time

import jax
import numpy as np
import optax
import pytest
from obstore.exceptions import AlreadyExistsError

import decentjax as dj
from decentjax.islands._records import sealed
from tests.islands.helpers import Link, Walker, log_of, together

TWO = {"w": np.zeros(3), "v": np.zeros(2)}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"start": TWO | {"w": np.zeros(4)}}, r"another model: w is float32\[3\] there"),
        ({"start": {"w": np.zeros(3)}}, "v is float32.* there and absent here"),
        ({"fragments": 2}, "other fragments"),
        ({"compressor": dj.compression.blockwise(4)}, "another compressor: None"),
        ({"outer": optax.sgd(0.7, 0.8)}, "another outer optimizer"),
        ({"outer": optax.sgd(0.7, 0.9, nesterov=True)}, "another outer optimizer"),
        ({"name": "zürich.1"}, "'zürich.1' is alive"),
    ],
)
def test_an_island_that_does_not_fit_is_refused_and_changes_nothing(url, change, message):
    settings = {"start": TWO, "outer": optax.sgd(0.7, 0.9), "grace": 1}
    with Walker(url, "zürich.1", **settings) as first:
        with pytest.raises(ValueError, match=message):
            Walker(url, **{"name": "b"} | settings | change)
        assert first.walk(1).finish().value == pytest.approx(0.7)


def test_islands_that_start_at_once_start_from_one_model(url):
    walkers = together(*(lambda i=i: Walker(url, f"n{i}", 0, {"w": [i / 1]}) for i in range(4)))
    values, seeds = {x.value for x in walkers}, {x.island.seed for x in walkers}
    for walker in walkers:
        walker.island.__exit__()
    assert (len(values), len(seeds)) == (1, 4)


def test_a_store_without_atomic_creation_is_refused(url):
    class Careless(Link):
        def put(self, key, data, **_):
            self.client.put(key, data)

    with pytest.raises(OSError, match="lacks atomic creation"):
        Walker(Careless(url), "a")


def test_a_store_that_looks_first_and_then_writes_is_refused(url):
    class Racy(Link):
        def put(self, key, data, mode=None, **_):
            if mode == "create" and any(x["path"] == key for x in self.client.list().collect()):
                raise AlreadyExistsError(key)
            time.sleep(0.3)
            self.client.put(key, data)

    with pytest.raises(OSError, match="lacks atomic creation"):
        Walker(Racy(url), "a")


def test_a_folder_without_hard_links_is_refused(tmp_path, monkeypatch):
    def link(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(os, "link", link)
    with pytest.raises(OSError, match=r"hard links.*give the bucket's URL"):
        Walker(tmp_path, "a")


def test_the_start_is_uploaded_behind_the_rounds_and_only_those_who_lack_it_download_it(url):
    first, second, go, read = Link(url), Link(url), threading.Event(), []
    first.before = lambda method, key: method == "put" and "state" in key and go.wait(60)
    second.before = lambda method, key: read.append(key)
    with Walker(first, "a", every=1, delay=0) as a:
        a.walk(2)
        with Walker(second, "b") as b:
            assert b.value == 2 and not any("state" in key for key in read)
        go.set()
        with Walker(second, "c", start={"w": np.ones(3)}) as c:
            assert c.value == 2 and any("state" in key for key in read)


def test_if_the_start_was_never_stored_only_its_holder_can_go_on(url):
    def refuse(method, key):
        if method == "put" and "state" in key:
            raise ConnectionError("the link is cut")

    link = Link(url)
    link.before = refuse
    with Walker(link, "a", every=1, delay=0) as a:
        a.walk(2)
    with pytest.raises(ValueError, match="Join with those same weights"):
        Walker(url, "b", start={"w": np.ones(3)}, grace=0.1)
    assert Walker(url, "a").finish().value == dj.load(url)["w"][0] == 2


def test_a_later_format_is_refused(url):
    Walker(url, "a").finish()
    store = log_of(url).store
    run = json.loads(bytes(store.read("islands.json", 2**20)))
    del run["seal"]
    store.write("islands.json", sealed(run | {"format": 3}))
    for attempt in (lambda: Walker(url, "a"), lambda: dj.load(url)):
        with pytest.raises(ValueError, match="has format 3"):
            attempt()


@pytest.mark.parametrize(
    "place", ["s3://key:hunter2@bucket/run", "az://bucket/run?sig=hunter2", "s3://k:hunter2/x@b/r"]
)
def test_a_secret_in_a_url_is_refused_and_not_repeated(place):
    with pytest.raises(ValueError, match="no credentials") as caught:
        dj.Island(place)
    assert "hunter2" not in str(caught.value)


def test_an_error_of_the_store_shows_no_secret(url, monkeypatch):
    def fail(*_):
        raise OSError("GET https://host/key?sig=abc123 as hunter2 failed: <Body>token</Body>")

    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT_KEY", "hunter2")
    link = Link(url)
    link.before = fail
    with pytest.raises(OSError, match=r"https://host/key as \*\*\* failed\.$") as caught:
        Walker(link, "a")
    assert caught.value.__cause__ is None and caught.value.__suppress_context__


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"store": "http://127.0.0.1/run"}, "starts with one of s3://"),
        ({"store": None}, "must be a path"),
        ({"name": "../up"}, "name must be"),
        ({"every": 0}, "every must be at least 1"),
        ({"every": 5, "delay": 6}, "delay must be at most every"),
        ({"fragments": 10**6}, "fragments must be at most 1,024"),
        ({"grace": 0}, "grace must be above 0"),
        ({"local_weight": 2}, "local_weight must be at most 1"),
        ({"outer": optax.sgd}, "outer"),
        ({"compressor": 4}, "compressor must be"),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises((TypeError, ValueError), match=message):
        dj.Island(**{"store": "run"} | settings)


def test_bad_calls(url):
    with dj.Island(url, every=1) as island:
        with pytest.raises(RuntimeError, match=r"island\.join"):
            island.step(TWO)
        with pytest.raises(ValueError, match="NaN"):
            island.join({"w": np.full(3, np.nan), "v": np.zeros(2)})
        params = island.join(TWO)
        with pytest.raises(ValueError, match="weight must be at least 0"):
            island.step(params, -1)
        with pytest.raises(ValueError, match="structure and shapes"):
            island.step({"w": params["w"]})
        with pytest.raises(TypeError, match="state= to all"):
            island.step(params, state=optax.adam(1.0).init(params))
        with pytest.raises(TypeError, match="outside of jit"):
            jax.jit(island.step)(params)
