"""Remembers from one run to the next which of a model's experts it uses most."""

from contextlib import suppress
from pathlib import Path

import numpy as np

from k3tui.checkpoint.archive import Archive, write_archive
from k3tui.engine.native import Floats
from k3tui.errors import K3Error
from k3tui.files import cache_dir

VERSION = 1
_KIND = "expert usage"


def _path(fingerprint: str) -> Path:
    return cache_dir() / "usage" / fingerprint


def load_usage(fingerprint: str, usage: Floats) -> None:
    """Fills in each expert's share of the tokens, if a sound record of those was saved."""
    with suppress(K3Error):
        archive = Archive(_path(fingerprint), _KIND, VERSION)
        saved = archive.read("usage", np.empty_like(usage))
        archive.metadata(dict)
        archive.finish()
        usage[:] = saved


def save_usage(fingerprint: str, usage: Floats) -> None:
    """A failure costs only a colder start next time, so it is passed over."""
    path = _path(fingerprint)
    with suppress(K3Error, OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_archive(path, _KIND, VERSION, {}, {"usage": usage})
