"""The few things that checkpoints ask of a folder or a bucket. Renaming is not among them."""

import contextlib
import dataclasses
import functools
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeAlias

from decentjax._urls import split_url, without_secrets


def open_store(directory: str | os.PathLike[str]) -> "Store":
    text = os.fspath(directory)
    if url := split_url(text, ("gs", "s3")):
        bucket, _, prefix = url[1].partition("/")
        return Bucket(url[0], bucket, prefix.strip("/") and f"{prefix.strip('/')}/")
    path = Path(text).expanduser().resolve()
    # TensorStore refuses the last two, and would take a backslash for a separator.
    if re.search(r"\\|\.__lock/|[\ud800-\udfff]", f"{path.as_posix()}/"):
        raise ValueError(
            f"Checkpoints can't be kept in {str(path)!r}: the path has a backslash or .__lock, or "
            "is not UTF-8. Use another name."
        )
    return Folder(path)


@dataclasses.dataclass(frozen=True)
class Folder:
    location: Path

    def __str__(self) -> str:
        return str(self.location)

    def __truediv__(self, name: str) -> "Folder":
        return Folder(self.location / name)

    def kvstore(self) -> Any:
        """The same place, for TensorStore. Its atomic writes would rename each file."""
        import tensorstore as ts

        spec = {"path": f"{self.location.as_posix()}/", "file_io_locking": {"mode": "non_atomic"}}
        return ts.KvStore.open({"driver": "file", **spec}).result()

    def names(self) -> dict[str, bool]:
        """What is in it, and whether each is a file."""
        try:
            return {entry.name: entry.is_file() for entry in os.scandir(self.location)}
        except FileNotFoundError:
            return {}
        except NotADirectoryError:
            raise ValueError(f"{self} is not a folder. Give checkpoints their own.") from None

    def read(self, name: str) -> bytes | None:
        try:
            return (self.location / name).read_bytes()
        except FileNotFoundError:
            return None

    def write(self, name: str, data: bytes) -> None:
        self.location.mkdir(parents=True, exist_ok=True)
        with (self.location / name).open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        _sync(self.location)

    def delete(self, name: str) -> None:
        """Delete a file or a folder, if it is there."""
        path = self.location / name
        with contextlib.suppress(FileNotFoundError):
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            else:
                path.unlink()
            _sync(self.location)

    def flush(self) -> None:
        """Make the folders within outlast a power cut. Files do so once written."""
        for folder, _, _ in os.walk(self.location, topdown=False):
            _sync(folder)
        _sync(self.location.parent)


def _sync(folder: Path | str) -> None:
    if os.name == "posix":  # Windows can't open a folder.
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@dataclasses.dataclass(frozen=True)
class Bucket:
    scheme: str
    bucket: str
    prefix: str

    def __str__(self) -> str:
        return f"{self.scheme}://{self.bucket}/{self.prefix}".rstrip("/")

    @property
    def location(self) -> str:
        return str(self)

    def __truediv__(self, name: str) -> "Bucket":
        return dataclasses.replace(self, prefix=f"{self.prefix}{name}/")

    def kvstore(self) -> Any:
        return _connect(self.scheme, self.bucket) / self.prefix

    def names(self) -> dict[str, bool]:
        with self._objects() as objects:
            parts = (key.decode().partition("/") for key in objects.list().result())
            return {name: not slash for name, slash, _ in parts if name}

    def read(self, name: str) -> bytes | None:
        with self._objects() as objects:
            found = objects.read(name).result()
            return found.value if found.state == "value" else None

    def write(self, name: str, data: bytes) -> None:
        with self._objects() as objects:
            objects.write(name, data).result()

    def delete(self, name: str) -> None:
        import tensorstore as ts

        with self._objects() as objects:
            objects.delete_range(ts.KvStore.KeyRange(f"{name}/", f"{name}0")).result()
            objects.write(name, None).result()

    def flush(self) -> None:
        """An object is durable once written."""

    @contextlib.contextmanager
    def _objects(self) -> Iterator[Any]:
        try:
            yield self.kvstore()
        except ValueError as error:
            raise OSError(f"Can't use {self}: {summary(error)}") from None


Store: TypeAlias = Folder | Bucket


@functools.cache
def _connect(scheme: str, bucket: str) -> Any:
    """Once, since each connection looks for credentials anew."""
    import tensorstore as ts

    return ts.KvStore.open(bucket_spec(scheme, bucket)).result()


def bucket_spec(scheme: str, bucket: str) -> dict[str, Any]:
    driver = "gcs" if scheme == "gs" else "s3"
    # About a minute of retries. The default would hide a wrong address for a quarter of an hour.
    spec = {"driver": driver, "bucket": bucket, f"{driver}_request_retries": {"max_retries": 6}}
    variables = (
        {"endpoint": "AWS_ENDPOINT_URL", "aws_region": "AWS_REGION"} if scheme == "s3" else {}
    )
    return spec | {key: os.environ[name] for key, name in variables.items() if os.getenv(name)}


def summary(error: BaseException) -> str:
    """One of TensorStore's long errors, in a line. It appends [name=value] details."""
    line = without_secrets(re.split(r" \[[a-z_ ]+=|\n", str(error))[0])
    return line if len(line) <= 400 else f"{line[:150]} ... {line[-245:]}"  # The reason is last.


@contextlib.contextmanager
def writing(store: Store) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        raise OSError(
            f"Can't write {store}: {summary(error)}. Earlier checkpoints are intact."
        ) from None
