"""A Hugging Face Hub on loopback, with the routes that a download uses."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest
from helpers import DEMO, PATIENCE
from huggingface_hub import constants, hf_hub_url

from k3tui.catalog.download.retries import Retries
from k3tui.checkpoint.shards import INDEX

LISTING = "the listing"
VISION = "model-00015-of-000014.safetensors"  # which the `hub` fixture adds to the demo
PAGE = (200, {"Content-Type": "text/html; charset=utf-8"}, b"<html>Please sign in</html>")


def is_large(name):
    return name.endswith(".safetensors")


def shards_fetched(hub):
    return sorted(name for name, _ in hub.transfers if is_large(name))


def git_sum(data):
    return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()


def etag(name, data):
    return hashlib.sha256(data).hexdigest() if is_large(name) else git_sum(data)


def xet_hash(data):
    """A hash that, like Xet's, looks like the file's SHA-256 and is not."""
    return hashlib.blake2s(data).hexdigest()


class Hub(ThreadingHTTPServer):
    """A Hub with one repository, which can be made to fail.

    `faults` lists, for a file or LISTING, what goes wrong with each of its next requests: a word
    that `transfer` knows, or the status, headers and body of a whole reply. Like some mirrors, it
    can list `names_only`, serve files without `redirects`, and send no `lengths`.
    """

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.name = "someone/tiny"
        self.head = "a" * 40
        self.commits = {}  # the files of each, by name
        self.names_only = False
        self.redirects = True
        self.lengths = True
        self.token = None  # set, it makes the repository gated
        self.faults = {}
        self.transfers = []  # the name and first byte of each GET of a file
        self.closing = threading.Event()

    def handle_error(self, *_):
        pass  # clients hang up on purpose


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def send(self, status, headers=(), body=b"", length=None):
        self.send_response(status)
        length = {"Content-Length": length or len(body)} if self.server.lengths else {}
        for header in {**dict(headers), **length}.items():
            self.send_header(*header)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        if found := re.fullmatch(f"/api/models/{hub.name}(?:/revision/(.*))?", path):
            self.describe(hub.head if found[1] in (None, "main") else found[1])
        elif found := re.fullmatch(rf"/{hub.name}/resolve/(\w+)/(.*)", path):
            self.resolve(hub.head if found[1] == "main" else found[1], found[2])
        elif found := re.fullmatch(r"/storage/(\w+)/(.*)", path):
            data = hub.commits[found[1]][found[2]]
            self.transfer(found[2], data, {"ETag": f'"{xet_hash(data)}"'})
        else:
            self.send(401, {"X-Error-Code": "RepoNotFound"})

    def do_HEAD(self):
        self.do_GET()

    def next_fault(self, name):
        faults = self.server.faults.get(name)
        return faults.pop(0) if faults else None

    def describe(self, commit):
        hub = self.server
        if fault := self.next_fault(LISTING):
            return None if fault == "hangs up" else self.send(*fault)
        if commit not in hub.commits:
            return self.send(404, {"X-Error-Code": "RevisionNotFound"})
        siblings = []
        for name, data in hub.commits[commit].items():
            facts = {"size": len(data), "blobId": git_sum(b"a pointer" if is_large(name) else data)}
            if is_large(name):
                facts["lfs"] = {"size": len(data), "sha256": etag(name, data), "pointerSize": 130}
            siblings.append({"rfilename": name, **({} if hub.names_only else facts)})
        listing = {"id": hub.name, "sha": commit, "siblings": siblings}
        return self.send(200, body=json.dumps(listing).encode())

    def resolve(self, commit, name):
        hub, data = self.server, self.server.commits[commit][name]
        tag = f'"{etag(name, data)}"'
        if hub.token and self.headers["Authorization"] != f"Bearer {hub.token}":
            self.send(401, {"X-Error-Code": "GatedRepo"})
        elif hub.redirects:
            size = {"X-Linked-Size": len(data)} if is_large(name) else {}
            place = {"Location": f"{hub.url}/storage/{commit}/{name}", "X-Repo-Commit": commit}
            self.send(302, {**place, **size, "X-Linked-Etag": tag})
        else:  # such a mirror has been seen to name another commit than its listing does
            self.transfer(name, data, {"ETag": tag, "X-Repo-Commit": "c" * 40})

    def transfer(self, name, data, headers):
        if self.command == "HEAD":
            return self.send(200, headers, data)
        fault = self.next_fault(name)
        start = int(re.fullmatch(r"bytes=(\d+)-", self.headers["Range"] or "bytes=0-")[1])
        self.server.transfers.append((name, start))
        if isinstance(fault, tuple):
            return self.send(*fault)
        if fault == "hangs up":
            return None
        start = 0 if fault in ("ignores ranges", "restarts and drops") else start
        body = bytes(len(data) - start) if fault == "corrupts" else data[start:]
        if start:
            headers["Content-Range"] = f"bytes {start}-{len(data) - 1}/{len(data)}"
        sent = {"drops": len(body) // 2, "stalls": len(body) // 2, "restarts and drops": 100}
        self.send(206 if start else 200, headers, body[: sent.get(fault)], len(body))
        return self.server.closing.wait(PATIENCE if fault == "stalls" else 0)


@pytest.fixture(name="hub")
def hub_fixture(monkeypatch, tmp_path):
    """A running Hub that has the demo, and to which this process and its children turn."""
    files = {path.name: path.read_bytes() for path in DEMO.iterdir()}
    index = json.loads(files[INDEX])
    index["weight_map"]["vision_tower.patch.weight"] = VISION
    server = Hub()
    server.files = {
        **files,
        INDEX: json.dumps(index).encode(),
        VISION: b"eyes",
        "modeling.py": b"#",
    }
    server.commits[server.head] = server.files
    for name, value in {
        "HF_ENDPOINT": server.url,
        "HF_HOME": tmp_path / "hf",
        "HF_HUB_CACHE": tmp_path / "hf/hub",
        "no_proxy": "127.0.0.1",
    }.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.delenv("HF_TOKEN", raising=False)
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, server.url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", server.url)
    assert hf_hub_url(server.name, INDEX).startswith(server.url)  # nothing leaves this machine
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "hf/token"))
    monkeypatch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", PATIENCE)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hf/hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    server.pauses = []
    monkeypatch.setattr(Retries, "sleep", lambda _, seconds: server.pauses.append(seconds))
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    yield server
    server.closing.set()
    server.shutdown()
    server.server_close()
