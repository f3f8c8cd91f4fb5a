"""What real buckets do to islands and checkpoints. test_s3.py runs these in its namespace."""

import http.client
import os
import socket
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

import numpy as np
import pytest
from obstore.store import S3Store

import decentjax as dj
from benchmarks import s3
from decentjax import _buckets
from decentjax.checkpoint import _store
from decentjax.islands._store import Store
from tests.islands.helpers import Walker

pytestmark = pytest.mark.skipif(not os.getenv("ISLANDS_TEST_BUCKET"), reason="test_s3.py runs it")


class Relay(BaseHTTPRequestHandler):
    """Passes requests on to the S3 server, unless the test's `refuses` or `cuts` say otherwise."""

    protocol_version = "HTTP/1.1"

    def relay(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append((self.command, self.path, self.headers["Authorization"]))
        if self.server.refuses(self.command, self.path):
            return self.send_error(429)
        upstream = http.client.HTTPConnection("127.0.0.1", s3.PORT)
        upstream.request(self.command, self.path, body, dict(self.headers))
        answer = upstream.getresponse()
        data, headers = answer.read(), dict(answer.getheaders())
        upstream.close()
        headers.pop("Transfer-Encoding", None)
        self.send_response_only(answer.status)
        for name, value in ({"Content-Length": len(data)} | headers | self.server.headers).items():
            self.send_header(name, value)
        self.end_headers()
        if self.server.cuts(self.command, self.path):
            self.wfile.write(data[:100])
            time.sleep(10.5)  # Past the 10 s within which obstore used to retry.
            return self.connection.shutdown(socket.SHUT_RDWR)
        self.wfile.write(data)

    do_GET = do_PUT = do_POST = do_HEAD = do_DELETE = relay

    def log_message(self, *_):
        pass


@pytest.fixture
def relay(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Relay) as server:
        server.requests, server.headers = [], {}
        server.refuses = server.cuts = lambda method, path: False
        server.url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        _store._connect.cache_clear(), _store._lister.cache_clear()
        yield server
        server.shutdown()
    _store._connect.cache_clear(), _store._lister.cache_clear()


def use_both(url):
    with dj.Checkpoints(f"{url}/saved", dj.Workers(1)) as saved:
        saved.save(1, {"params": np.ones((1, 2))})
    Walker(f"{url}/run", "a").walk(1).finish()
    assert dj.load(f"{url}/saved")[0] == dj.load(f"{url}/run")["w"][0] == 1


@pytest.mark.parametrize("source", ["keys", "process"])
def test_a_profile_gives_the_credentials_region_and_endpoint(
    url, relay, tmp_path, monkeypatch, source
):
    key, secret = s3.KEYS.values()
    answer = f'{{"Version": 1, "AccessKeyId": "{key}", "SecretAccessKey": "{secret}"}}'
    lines = {
        "keys": f"aws_access_key_id = {key}\naws_secret_access_key = {secret}",
        "process": f"credential_process = echo '{answer}'",
    }
    (tmp_path / "credentials").write_text(f"[lab]\n{lines[source]}\n")
    (tmp_path / "config").write_text(
        f"[profile lab]\nregion = eu-west-3\nendpoint_url = {relay.url}"
    )
    for name in ("ACCESS_KEY_ID", "SECRET_ACCESS_KEY", "REGION", "ENDPOINT_URL"):
        monkeypatch.delenv(f"AWS_{name}")
    monkeypatch.setenv("AWS_PROFILE", "lab")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    use_both(url)
    assert all("/eu-west-3/s3/" in signature for *_, signature in relay.requests)


def test_the_variable_for_s3_and_the_buckets_own_region_come_first(url, relay, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", relay.url)
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:1")
    relay.headers["x-amz-bucket-region"] = "ap-south-1"
    use_both(url)
    assert all("/ap-south-1/s3/" in x for method, _, x in relay.requests if method != "HEAD")


@pytest.mark.parametrize(
    ("variable", "value", "message"),
    [("AWS_PROFILE", "absent", "absent.* could not be found"), ("AWS_ALLOW_HTTP", "false", "use")],
)
def test_what_the_environment_forbids_is_refused(url, relay, monkeypatch, variable, value, message):
    monkeypatch.setenv(variable, value)
    for attempt in (lambda: Walker(url, "a"), lambda: dj.load(url)):
        with pytest.raises(OSError, match=message):
            attempt()


def test_a_key_that_takes_one_write_a_second(url, relay):
    written = {}

    def refuses(method, path):
        if method == "PUT" and time.monotonic() - written.get(path, -1) < 1:
            return True
        written[path] = time.monotonic() if method == "PUT" else written.get(path, -1)

    relay.refuses = refuses
    assert Walker(url, "a").walk(1).finish().value == 1


def test_a_download_that_breaks_late_is_resumed(url, relay):
    Walker(url, "a", start={"w": np.zeros(1000)}).finish()
    once = iter([True])
    relay.cuts = lambda method, path: method == "GET" and "state" in path and next(once, False)
    with Walker(url, "b", start={"w": np.ones(1000)}) as b:
        assert b.value == 0 and not next(once, False)


def test_a_save_does_not_list_the_chunks_of_earlier_ones(url, relay):
    with dj.Checkpoints(url, dj.Workers(1)) as saved:
        saved.save(1, {"params": np.ones((1, 2))})
        relay.requests.clear()
        saved.save(2, {"params": np.ones((1, 2))})
    queries = (parse_qs(urlsplit(path).query) for _, path, _ in relay.requests)
    lists = [query for query in queries if "list-type" in query]
    chunk = f"{url.rpartition('/')[2]}/decentjax-00000001/arrays/0"
    assert lists and all("delimiter" in x or not chunk.startswith(x["prefix"][0]) for x in lists)


def test_a_users_store_gets_our_timeouts_and_keeps_its_own():
    store = Store(S3Store("runs", client_options={"connect_timeout": "9s"}))
    store.open(make=True)
    options, upload = store._client.client_options, store._uploader.client_options
    assert (options["timeout"], options["connect_timeout"]) == ("24h", "9s")
    assert (options["read_timeout"], upload["read_timeout"]) == ("90s", "15min")


def test_azures_variables_and_googles_federation_file_are_understood(tmp_path, monkeypatch):
    """No request is made."""
    connection = "AccountName=lab;AccountKey=a2V5;BlobEndpoint=http://127.0.0.1:1/lab"
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", connection)
    config = _buckets.connect("az", "runs").config
    assert (config["account_name"], config["account_key"]) == ("lab", "a2V5")
    (tmp_path / "federation.json").write_text(
        '{"type": "external_account", "audience": "a", "subject_token_type": "t", '
        '"token_url": "http://127.0.0.1:1", "credential_source": {"file": "token"}}'
    )
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "federation.json"))
    monkeypatch.setenv("GOOGLE_CLOUD_PROJECT", "lab")
    credentials = _buckets.connect("gs", "runs").credential_provider.credentials
    assert credentials.info["token_url"] == "http://127.0.0.1:1"
