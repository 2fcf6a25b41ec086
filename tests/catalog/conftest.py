import json
import threading

import pytest
from helpers import DEMO, PATIENCE
from hub import VISION, Hub
from huggingface_hub import constants, hf_hub_url

from k3tui.catalog.download.retries import Retries
from k3tui.checkpoint.shards import INDEX


@pytest.fixture
def hub(monkeypatch, tmp_path):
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
