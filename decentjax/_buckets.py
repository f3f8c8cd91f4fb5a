"""Reach a bucket with the credentials, region and endpoint that the cloud's own tools would use."""

import contextlib
import os
import re
from collections.abc import Iterator
from datetime import timedelta
from typing import Any, NamedTuple

from decentjax._urls import without_secrets

#: obstore's own limit, 30 s for a whole request, is too short for a slow link.
_TIMEOUTS: dict[str, Any] = {"timeout": "24h", "read_timeout": "90s", "connect_timeout": "5s"}
#: These outlast a store that allows one write a second to a key. `retry_timeout` counts from a
#: request's start, and a download that breaks after it is not resumed, so it is long.
_RETRIES: Any = {
    "max_retries": 10,
    "retry_timeout": timedelta(hours=24),
    "backoff": {
        "init_backoff": timedelta(seconds=0.1),
        "max_backoff": timedelta(seconds=2),
        "base": 3,
    },
}
#: boto3 renews credentials 15 minutes before they expire, so those that it gives last this long.
CREDENTIALS_LAST = timedelta(minutes=10)
_AMAZONS = re.compile(r"https://s3(\.[a-z0-9-]+)?\.amazonaws\.com")
#: obstore's settings, and their names for Azure's command line and in a connection string.
_AZURE = {
    "account_name": ("AZURE_STORAGE_ACCOUNT", "AccountName"),
    "account_key": ("AZURE_STORAGE_KEY", "AccountKey"),
    "sas_key": ("AZURE_STORAGE_SAS_TOKEN", "SharedAccessSignature"),
    "endpoint": ("AZURE_STORAGE_SERVICE_ENDPOINT", "BlobEndpoint"),
}
#: With one of these variables, obstore finds the credentials itself.
_OBSTORES_OWN = re.compile(
    r"GOOGLE_(SERVICE_ACCOUNT|SKIP_SIGNATURE|BEARER_TOKEN).*"
    r"|AZURE_(STORAGE_)?((ACCOUNT|ACCESS|MASTER|SAS)_KEY|TOKEN|USE_EMULATOR|SKIP_SIGNATURE)"
)


class StoreError(OSError):
    """The store did not answer, or refused."""


class S3Place(NamedTuple):
    session: Any
    region: str
    #: None for Amazon's own.
    endpoint: str | None


def find_on_s3(bucket: str) -> S3Place:
    """The bucket's own region comes first, since Amazon's tools follow a redirection to it."""
    import boto3
    from botocore import config, exceptions

    try:
        session = boto3.Session(region_name=os.getenv("AWS_REGION") or None)
        if session.get_credentials() is None:
            raise exceptions.NoCredentialsError
        once = config.Config(connect_timeout=5, retries={"total_max_attempts": 1})
        client = session.client("s3", config=once)
        try:
            with contextlib.closing(client):
                answer = client.head_bucket(Bucket=bucket)
        except exceptions.ClientError as error:  # A refusal names the region too.
            answer = error.response
    except exceptions.BotoCoreError as error:
        raise StoreError(str(error)) from None
    headers, endpoint = answer["ResponseMetadata"]["HTTPHeaders"], client.meta.endpoint_url
    region = headers.get("x-amz-bucket-region") or session.region_name or "us-east-1"
    return S3Place(session, region, None if _AMAZONS.fullmatch(endpoint) else endpoint)


def connect(scheme: str, bucket: str, prefix: str = "") -> Any:
    """An obstore store for the keys under `prefix`."""
    from obstore import store

    kinds = {"s3": (store.S3Store, _s3), "gs": (store.GCSStore, _gs), "az": (store.AzureStore, _az)}
    kind, find = kinds[scheme]
    config, provider = find(bucket)
    options = dict(_TIMEOUTS)
    if config.get("endpoint", "").startswith("http://"):
        options["allow_http"] = os.getenv("AWS_ALLOW_HTTP", "true")
    return kind(
        bucket,
        prefix=prefix.strip("/") or None,
        config=config,
        credential_provider=provider,
        client_options=options,
        retry_config=_RETRIES,
    )


def with_timeouts(client: Any, **timeouts: str) -> Any:
    """A copy of a bucket's store with our timeouts and retries, where it has none of its own."""
    from obstore import store

    if type(client) not in (store.S3Store, store.GCSStore, store.AzureStore):
        return client
    return type(client)(
        prefix=client.prefix,
        config=client.config,
        credential_provider=client.credential_provider,
        client_options=_TIMEOUTS | (client.client_options or {}) | timeouts,
        retry_config=client.retry_config or _RETRIES,
    )


def _s3(bucket: str) -> tuple[dict[str, Any], Any]:
    from obstore.auth.boto3 import Boto3CredentialProvider

    session, region, endpoint = find_on_s3(bucket)
    provider = Boto3CredentialProvider(session, ttl=CREDENTIALS_LAST)
    provider.config = {"region": region}
    return {"region": region} | ({"endpoint": endpoint} if endpoint else {}), provider


def _gs(_: str) -> tuple[dict[str, Any], Any]:
    import google.auth
    from obstore.auth.google import GoogleCredentialProvider

    if _is_left_to_obstore("GOOGLE"):
        return {}, None
    try:
        credentials = google.auth.default(["https://www.googleapis.com/auth/cloud-platform"])[0]
    except google.auth.exceptions.GoogleAuthError as error:
        raise StoreError(str(error)) from None
    # obstore would try to parse the variable's file, and knows only some kinds.
    return {"application_credentials": ""}, GoogleCredentialProvider(credentials)


def _az(_: str) -> tuple[dict[str, Any], Any]:
    from obstore.auth.azure import AzureCredentialProvider

    parts = os.getenv("AZURE_STORAGE_CONNECTION_STRING", "").split(";")
    connection = {name: value for name, _, value in (part.partition("=") for part in parts)}
    config = {
        key: value
        for key, (variable, field) in _AZURE.items()
        if (value := connection.get(field) or os.getenv(variable))
    }
    has_key = config.keys() & {"account_key", "sas_key"} or _is_left_to_obstore("AZURE")
    return config, None if has_key else AzureCredentialProvider()


def _is_left_to_obstore(cloud: str) -> bool:
    return any(name.startswith(cloud) and _OBSTORES_OWN.fullmatch(name) for name in os.environ)


@contextlib.contextmanager
def plain_errors(place: Any) -> Iterator[None]:
    """Turns what a store raises into a `StoreError` of one line, which holds no secret."""
    from obstore import exceptions

    try:
        yield
    except (exceptions.BaseError, OSError, NotImplementedError) as error:
        failure = StoreError(f"Can't use {place}: {_reason(error)}")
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
