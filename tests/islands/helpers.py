"""Islands in one process, with a model that only adds numbers up."""

import concurrent.futures
import time

import numpy as np

import decentjax as dj
from decentjax.islands._log import Entry, Log
from decentjax.islands._store import Store

#: With these, the outer parameters are the sum of the rounds' weighted means.
PLAIN = {"outer": None, "compressor": None, "fragments": 1, "grace": 30}


class Walker:
    """An island whose every step adds `stride` to all its parameters."""

    def __init__(self, url, name, stride=1.0, start=None, **settings):
        self.island, self.stride = dj.Island(url, name=name, **PLAIN | settings), stride
        self.params = self.island.join({"w": np.zeros(3)} if start is None else start)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.island.__exit__()

    @property
    def value(self):
        return float(np.ravel(self.params["w"])[0])

    @property
    def replica(self):
        return self.island._rounds.replica

    def walk(self, steps, weight=1.0, loss=None):
        for _ in range(steps):
            moved = {name: np.asarray(x) + self.stride for name, x in self.params.items()}
            self.params = self.island.step(moved, weight, loss=loss)
        return self

    def reach(self, round_):
        """Wait until `round_` is the open one, and merge what there is, without a step."""
        until(lambda: self.rest().replica.round >= round_)
        return self.rest()

    def rest(self):
        self.params = self.island.advance(self.params, None, 0, 0.0, None)[0]
        return self

    def finish(self):
        self.params = self.island.finish(self.params)
        return self

    def die(self):
        """Fall silent without a word."""
        self.island._rounds.member._heartbeat.stop()
        self.island.__exit__()


def until(ready, seconds=60):
    end = time.monotonic() + seconds
    while not ready():
        assert time.monotonic() < end, "waited in vain"
        time.sleep(0.01)


def together(*functions):
    with concurrent.futures.ThreadPoolExecutor(len(functions)) as pool:
        return [future.result() for future in [pool.submit(function) for function in functions]]


def log_of(url):
    log = Log(Store(url))
    log.store.open(make=False)
    log.describe()
    return log


def counted(url, round_, field="weight"):
    """A field of each name's marker in a round."""
    markers = log_of(url).read(Entry("commit", round_))["markers"]
    return {marker["island"].partition(".")[2]: marker[field] for marker in markers}


def lockstep(*walkers, steps=1, **options):
    together(*(lambda walker=walker: walker.walk(steps, **options) for walker in walkers))


def damage(url, key):
    store = log_of(url).store
    data = bytearray(store.read(key, 2**30))
    data[len(data) // 2] ^= 1
    store.write(key, bytes(data))


class Link:
    """One island's way to the store. `before` and `after` get each call's method and key."""

    def __init__(self, url):
        store = Store(url)
        store.open(make=True)
        self.client, self.is_cut = store._client, False
        self.before = self.after = lambda method, key: None

    def __getattr__(self, method):
        def call(key, *args, **options):
            if self.is_cut:
                raise ConnectionError("the link is cut")
            self.before(method, key)
            result = getattr(self.client, method)(key, *args, **options)
            self.after(method, key)
            return result

        return call
