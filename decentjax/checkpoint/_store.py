"""The few things that checkpoints ask of a folder or a bucket. Renaming is not among them."""

import atexit
import contextlib
import dataclasses
import functools
import os
import re
import shlex
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeAlias

from decentjax import _buckets as buckets
from decentjax._disk import sync_folder, write_synced
from decentjax._urls import split_url, without_secrets

#: Prints boto3's credentials as a `credential_process` must. TensorStore can't call Python for
#: them, and its own search misses some, such as those of single sign-on.
_PRINT_CREDENTIALS = (
    "import boto3, datetime as d, json; "
    "c = boto3.Session().get_credentials().get_frozen_credentials(); "
    f"end = d.datetime.now(d.UTC) + d.timedelta(seconds={buckets.CREDENTIALS_LAST.seconds}); "
    "print(json.dumps(dict(Version=1, AccessKeyId=c.access_key, SecretAccessKey=c.secret_key, "
    'SessionToken=c.token or "", Expiration=end.strftime("%Y-%m-%dT%H:%M:%SZ"))))'
)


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

    @property
    def parent(self) -> "Folder":
        return Folder(self.location.parent)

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
        write_synced(self.location / name, data)
        sync_folder(self.location)

    def delete(self, name: str) -> None:
        """Delete a file or a folder, if it is there."""
        path = self.location / name
        with contextlib.suppress(FileNotFoundError):
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            else:
                path.unlink()
            sync_folder(self.location)

    def flush(self) -> None:
        """Make the folders within outlast a power cut. Files do so once written."""
        for folder, _, _ in os.walk(self.location, topdown=False):
            sync_folder(folder)
        sync_folder(self.location.parent)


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

    @property
    def parent(self) -> "Bucket":
        return dataclasses.replace(self, prefix=re.sub(r"[^/]*/$", "", self.prefix))

    def kvstore(self) -> Any:
        return _connect(self.scheme, self.bucket) / self.prefix

    def names(self) -> dict[str, bool]:
        """Through obstore, since TensorStore would list all that is below each name too."""
        with buckets.plain_errors(self):
            found = _lister(self.scheme, self.bucket).list_with_delimiter(self.prefix or None)
        files = (x["path"] for x in found["objects"])
        names = dict.fromkeys(files, True) | dict.fromkeys(found["common_prefixes"], False)
        below = {path[len(self.prefix) :]: is_file for path, is_file in names.items()}
        return {x: is_file for x, is_file in below.items() if x and (is_file or self._has_keys(x))}

    def _has_keys(self, folder: str) -> bool:
        """Some servers go on listing a folder that was emptied. A checkpoint's shows at once."""
        if self.read(f"{folder}/manifest.sha256") is not None:
            return True
        with buckets.plain_errors(self):
            return any(_lister(self.scheme, self.bucket).list(self.prefix + folder, chunk_size=1))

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
        except (ValueError, buckets.StoreError) as error:
            raise OSError(f"Can't use {self}: {summary(error)}") from None


Store: TypeAlias = Folder | Bucket
_lister = functools.cache(buckets.connect)


@functools.cache
def _connect(scheme: str, bucket: str) -> Any:
    """Once, since each connection looks for credentials anew."""
    import tensorstore as ts

    return ts.KvStore.open(bucket_spec(scheme, bucket)).result()


def bucket_spec(scheme: str, bucket: str) -> dict[str, Any]:
    driver = "gcs" if scheme == "gs" else "s3"
    # About a minute of retries. The default would hide a wrong address for a quarter of an hour.
    spec = {"driver": driver, "bucket": bucket, f"{driver}_request_retries": {"max_retries": 6}}
    if scheme == "gs":
        return spec
    _, region, endpoint = buckets.find_on_s3(bucket)
    profile = {"type": "profile", "profile": "default", "credentials_file": os.devnull}
    spec |= {"aws_region": region, "aws_credentials": profile | {"config_file": _aws_profile()}}
    return spec | ({"endpoint": endpoint} if endpoint else {})


@functools.cache
def _aws_profile() -> str:
    """The path of a profile that takes its credentials from boto3. It holds no secret."""
    command = shlex.join([sys.executable, "-P", "-c", _PRINT_CREDENTIALS.replace("; ", ";")])
    with tempfile.NamedTemporaryFile("w", prefix="decentjax-", delete=False) as file:
        file.write(f"[default]\ncredential_process = {command}\n")
    atexit.register(Path(file.name).unlink, missing_ok=True)
    return file.name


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
