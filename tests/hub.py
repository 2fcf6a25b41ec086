"""A Hugging Face Hub on loopback, with the two routes that a download uses."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


class Hub(ThreadingHTTPServer):
    """`troubles` lists, for a file, what goes wrong with each of its next transfers."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.name, self.head, self.commits = "someone/tiny", "a" * 40, {}
        self.token, self.troubles, self.transfers = None, {}, []
        self.closing = threading.Event()

    def handle_error(self, *_):
        pass  # clients hang up on purpose


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def send(self, status, body=b"", headers=(), length=None):
        self.send_response(status)
        for header in [*dict(headers).items(), ("Content-Length", length or len(body))]:
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body)

    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        if found := re.fullmatch(f"/api/models/{hub.name}(?:/revision/(.*))?", path):
            self.describe(hub.head if found[1] in (None, "main") else found[1])
        elif found := re.fullmatch(f"/{hub.name}/resolve/(.*)", path):
            if hub.token and self.headers["Authorization"] != f"Bearer {hub.token}":
                self.send(401, headers={"X-Error-Code": "GatedRepo"})
            else:
                self.send(302, headers={"Location": f"{hub.url}/storage/{found[1]}"})
        elif found := re.fullmatch(r"/storage/(\w+)/(.*)", path):
            self.transfer(found[2], hub.commits[found[1]][found[2]])
        else:
            self.send(401, headers={"X-Error-Code": "RepoNotFound"})

    def describe(self, commit):
        if commit not in self.server.commits:
            self.send(404, headers={"X-Error-Code": "RevisionNotFound"})
            return
        siblings = []
        for name, data in self.server.commits[commit].items():
            lfs = {
                "size": len(data),
                "sha256": hashlib.sha256(data).hexdigest(),
                "pointerSize": 130,
            }
            large = {"lfs": lfs} if name.endswith(".safetensors") else {}
            siblings.append({"rfilename": name, "size": len(data), **large})
        self.send(
            200, json.dumps({"id": self.server.name, "sha": commit, "siblings": siblings}).encode()
        )

    def transfer(self, name, data):
        troubles = self.server.troubles.get(name)
        trouble = troubles.pop(0) if troubles else None
        start = int(re.fullmatch(r"bytes=(\d+)-", self.headers["Range"] or "bytes=0-")[1])
        start = 0 if trouble == "ignores ranges" else start
        self.server.transfers.append((name, start))
        body = bytes(len(data) - start) if trouble == "corrupts" else data[start:]
        span = {"Content-Range": f"bytes {start}-{len(data) - 1}/{len(data)}"} if start else {}
        if trouble == "busy":
            self.send(503)
        elif trouble in ("drops", "stalls"):
            self.send(206 if start else 200, body[: len(body) // 2], span, len(body))
            self.server.closing.wait(20 if trouble == "stalls" else 0)
        else:
            self.send(206 if start else 200, body, span)
