"""A directory or a bucket, through obstore. Its errors are put in words that hold no secret."""

import contextlib
import os
import re
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

from decentjax._urls import split_url, without_secrets

_SCHEMES = ("s3", "gs", "az")
#: The rounds try again themselves. The default limit, 30 s a request, is too short for slow links.
_OPTIONS: dict[str, Any] = {"timeout": "30min", "read_timeout": "90s", "connect_timeout": "5s"}
_RETRIES: Any = {"max_retries": 2, "retry_timeout": timedelta(seconds=10)}


class StoreError(OSError):
    """The store did not answer, or refused."""


class DamageError(ValueError):
    """An object is missing, or is not what was written."""


class Store:
    """`place` is a path, a bucket's URL, or one of obstore's stores."""

    def __init__(self, place: Any) -> None:
        self._place, self._folder, self._client = place, None, None
        if not isinstance(place, str | os.PathLike):
            if not hasattr(place, "list_with_delimiter"):
                raise TypeError(
                    f"store must be a path, a URL or an obstore store, not {type(place).__name__}."
                )
            self._client, self._place = place, f"the {type(place).__name__}"
        elif url := split_url(os.fspath(place), _SCHEMES):
            if "#" in url[1]:  # obstore would drop all after it.
                raise ValueError("The URL of islands' store must have no #.")
        else:
            self._place = self._folder = Path(place).expanduser().resolve()

    def __str__(self) -> str:
        return str(self._place)

    def open(self, *, make: bool) -> None:
        from obstore import store

        with self._errors():
            if self._folder is not None:
                self._client = store.LocalStore(self._folder, mkdir=make)
            elif self._client is None:
                plain = os.getenv("AWS_ENDPOINT_URL", "").startswith("http://")
                options: Any = _OPTIONS | ({"allow_http": True} if plain else {})
                self._client = store.from_url(
                    self._place, client_options=options, retry_config=_RETRIES
                )

    def times(self, folder: str) -> dict[str, float]:
        """The names in a folder, and when each was written, by the store's clock."""
        with self._errors() as client:
            found = client.list_with_delimiter(folder)["objects"]
        return {x["path"].rpartition("/")[2]: x["last_modified"].timestamp() for x in found}

    def read(self, key: str, most: int) -> memoryview | None:
        """None if it is missing. An object of over `most` bytes is not downloaded."""
        with self._errors() as client, contextlib.suppress(FileNotFoundError):
            found = client.get(key)
            if found.meta["size"] > most:
                raise DamageError(f"{key} has {found.meta['size']:,} bytes, not {most:,}")
            return memoryview(found.bytes())
        return None

    def write(self, key: str, data: bytes) -> None:
        with self._errors() as client:
            # S3 allows 10,000 parts.
            client.put(key, data, chunk_size=max(2**23, len(data) // 9000), max_concurrency=4)

    def create(self, key: str, data: bytes) -> bool:
        """Whether it was absent. A retried request may say no of what it wrote itself."""
        from obstore.exceptions import AlreadyExistsError

        with self._errors() as client, contextlib.suppress(AlreadyExistsError):
            client.put(key, data, mode="create")
            return True
        return False

    def delete(self, keys: Sequence[str]) -> None:
        for key in keys:
            with self._errors() as client, contextlib.suppress(FileNotFoundError):
                client.delete(key)

    def delete_where(self, folder: str, is_spent: Callable[[str], bool]) -> None:
        if self._folder is None:
            self.delete([f"{folder}/{name}" for name in self.times(folder) if is_spent(name)])
            return
        with self._errors():  # With the unfinished files of killed writers, which obstore hides.
            for path in (self._folder / folder).iterdir():
                if is_spent(path.name):
                    path.unlink(missing_ok=True)

    @contextlib.contextmanager
    def _errors(self) -> Iterator[Any]:
        from obstore import exceptions

        try:
            yield self._client
        except (exceptions.BaseError, OSError, NotImplementedError) as error:
            failure = StoreError(f"Can't use {self}: {_reason(error)}")
        else:
            return
        raise failure from None


def _reason(error: Exception) -> str:
    text = str(error)
    code = re.search(r"<Code>(\w+)</Code>", text)
    line = without_secrets(re.split(r"\n|<", text)[0]).rstrip(": .")
    if "NoSuchBucket" in text or "ContainerNotFound" in text:
        return "there is no such bucket. Create it first."
    if type(error).__name__ in ("PermissionDeniedError", "UnauthenticatedError") or " 403 " in line:
        named = f" ({code[1]})" if code else ""
        return f"access was denied{named}. Check the credentials, and what they are allowed."
    return f"{line}{f' ({code[1]})' if code else ''}."
