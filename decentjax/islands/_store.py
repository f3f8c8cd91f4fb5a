"""A directory or a bucket, as keys and bytes."""

import contextlib
import os
import secrets
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from decentjax import _buckets as buckets
from decentjax._disk import sync_folder, write_synced
from decentjax._urls import split_url

_SCHEMES = ("s3", "gs", "az")
#: obstore waits for an answer from a request's first byte on. So a larger upload gets longer.
_SMALL_UPLOAD, _UPLOAD_TIMEOUT = 2**20, "15min"


class DamageError(ValueError):
    """An object is missing, or is not what was written."""


class Stamp(NamedTuple):
    """When an object was written, by the store's clock, and a tag that changes at each write."""

    time: float
    tag: str | None


class Store:
    """`place` is a path, a bucket's URL, or one of obstore's stores."""

    def __init__(self, place: Any) -> None:
        self._place, self._folder, self._url = place, None, None
        self._client: Any = None
        if not isinstance(place, str | os.PathLike):
            if not hasattr(place, "list_with_delimiter"):
                raise TypeError(
                    f"store must be a path, a URL or an obstore store, not {type(place).__name__}."
                )
            self._client, self._place = place, f"the {type(place).__name__}"
        elif url := split_url(os.fspath(place), _SCHEMES):
            if "#" in url[1]:  # obstore would drop all after it.
                raise ValueError("The URL of islands' store must have no #.")
            self._url = url
        else:
            self._place = self._folder = Path(place).expanduser().resolve()
        #: The bytes that this process has written and read.
        self.sent = self.received = 0

    def __str__(self) -> str:
        return str(self._place)

    @property
    def is_bucket(self) -> bool:
        """Whether its traffic may cost money."""
        from obstore import store

        return not isinstance(self._client, store.LocalStore | store.MemoryStore)

    def open(self, *, make: bool) -> None:
        from obstore import store

        with buckets.plain_errors(self):
            if self._folder is not None:
                self._client = store.LocalStore(self._folder, mkdir=make)
            elif self._url is not None:
                bucket, _, prefix = self._url[1].partition("/")
                self._client = buckets.connect(self._url[0], bucket, prefix)
            else:
                self._client = buckets.with_timeouts(self._client)
                if isinstance(self._client, store.LocalStore):
                    self._folder = self._client.prefix
            self._uploader = buckets.with_timeouts(self._client, read_timeout=_UPLOAD_TIMEOUT)

    def stamps(self, folder: str, after: str = "") -> dict[str, Stamp]:
        """Of the names in a folder, those that sort after `after`."""
        with buckets.plain_errors(self):
            offset = {"offset": f"{folder}/{after}"} if after else {}
            found = self._client.list(folder, **offset).collect()
        return {
            x["path"].rpartition("/")[2]: Stamp(x["last_modified"].timestamp(), x["e_tag"])
            for x in found
        }

    def read(self, key: str, most: int) -> memoryview | None:
        """None if it is missing. An object of over `most` bytes is not downloaded."""
        with buckets.plain_errors(self), contextlib.suppress(FileNotFoundError):
            found = self._client.get(key)
            if found.meta["size"] > most:
                raise DamageError(f"{key} has {found.meta['size']:,} bytes, not {most:,}")
            self.received += found.meta["size"]
            return memoryview(found.bytes())
        return None

    def write(self, key: str, data: bytes, *, lasting: bool = True) -> None:
        """In a folder, only what is `lasting` is synced to the disk."""
        with buckets.plain_errors(self):
            if self._folder is not None and lasting:
                _put_synced(self._folder / key, data, os.replace)
            else:
                client = self._client if len(data) <= _SMALL_UPLOAD else self._uploader
                # S3 allows 10,000 parts.
                client.put(key, data, chunk_size=max(2**23, len(data) // 9000), max_concurrency=4)
        self.sent += len(data)

    def create(self, key: str, data: bytes) -> bool:
        """Whether it was absent. A retried request may say no of what it wrote itself."""
        from obstore.exceptions import AlreadyExistsError

        self.sent += len(data)
        with buckets.plain_errors(self), contextlib.suppress(AlreadyExistsError, FileExistsError):
            if self._folder is None:
                self._client.put(key, data, mode="create")
            else:
                _put_synced(self._folder / key, data, _link)
            return True
        return False

    def delete(self, keys: Sequence[str]) -> None:
        with buckets.plain_errors(self), contextlib.suppress(FileNotFoundError):
            if self._folder is not None:
                for key in keys:
                    (self._folder / key).unlink(missing_ok=True)
            elif keys:
                self._client.delete(list(keys))

    def delete_where(self, folder: str, is_spent: Callable[[str], bool]) -> None:
        names: Any = self.stamps(folder)
        if self._folder is not None and names:
            with buckets.plain_errors(self):  # obstore hides the files of killed writers.
                names = os.listdir(self._folder / folder)
        self.delete([f"{folder}/{name}" for name in names if is_spent(name)])


def _put_synced(path: Path, data: bytes, publish: Callable[[Path, Path], None]) -> None:
    """The bytes reach the disk before the name does. obstore syncs neither."""
    if not path.parent.exists():
        path.parent.mkdir(exist_ok=True)
        sync_folder(path.parents[1])
    unfinished = path.with_name(f"{path.name}#{secrets.randbits(60)}")  # obstore doesn't list it.
    try:
        write_synced(unfinished, data)
        publish(unfinished, path)
    finally:
        unfinished.unlink(missing_ok=True)
    sync_folder(path.parent)


def _link(source: Path, target: Path) -> None:
    try:
        os.link(source, target)
    except (FileExistsError, FileNotFoundError):
        raise
    except OSError as error:
        raise OSError(
            f"islands agree by making hard links, and this folder can't ({error.strerror}). If it "
            "is a mounted bucket, give the bucket's URL. Otherwise use another disk"
        ) from None
