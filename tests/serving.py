"""A real `k3tui serve` in a process of its own, on loopback."""

import re
import threading
from functools import cached_property

import httpx2
import openai
from helpers import spawn, wait_until

_URL = re.compile(r"(http://\S+)/v1")


class Served:
    def __init__(self, *args, **options):
        self.process = spawn("serve", *args, "--port", 0, **options)
        self.lines = []
        reader = threading.Thread(target=self.lines.extend, args=[self.process.stderr], daemon=True)
        reader.start()
        wait_until(lambda: _URL.search(self.log) or not reader.is_alive())
        assert _URL.search(self.log), self.log
        self.url = _URL.search(self.log)[1]
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key="any", max_retries=0)
        self.http = httpx2.Client(base_url=self.url, timeout=60, trust_env=False)

    @cached_property
    def anthropic(self):
        import anthropic  # which takes a second, and most tests do not need

        options = {"api_key": "any", "max_retries": 0, "http_client": self.http}
        return anthropic.Anthropic(base_url=self.url, **options)

    @property
    def log(self):
        return "".join(self.lines)

    def metric(self, name):
        return float(re.search(rf"^{name} (\S+)", self.http.get("/metrics").text, re.M)[1])

    def wait_until_idle(self):
        wait_until(lambda: self.metric("k3tui_jobs") == 0)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.client.close()
        self.http.close()
        self.process.terminate()
        self.process.wait()
        assert "Traceback" not in self.log
