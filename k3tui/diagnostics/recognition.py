"""Decides whose known answers apply to a model's folder, and whether it must agree with them."""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from k3tui.catalog.find import DEMO, Origin
from k3tui.catalog.sums import file_sha256
from k3tui.checkpoint.links import locate
from k3tui.checkpoint.network import Config
from k3tui.diagnostics.known_answers import ANSWER_KEYS, AnswerKey, Outline
from k3tui.reporter import Report


class Recognition(NamedTuple):
    key: AnswerKey | None
    exact: bool  # these are the weights that the key is of, and not merely like them
    explanation: str


_UNKNOWN = Recognition(None, False, "No answer is known for these weights.")
_NOT_COUNTED = "They are compared, but a difference does not count."


def recognise(folder: Path, config: Config, origin: Origin | None, report: Report) -> Recognition:
    """Goes by where a folder was downloaded from, and otherwise by its shape and its files' sums.

    A download is held to its answers even if its files have changed, since that may be damage.
    """
    if origin:
        key = ANSWER_KEYS.get(origin.repository)
        return _recognise_download(folder, key, origin, report) if key else _UNKNOWN
    outline = Outline(config.family, config.layers, config.hidden, config.vocabulary)
    key = next((key for key in ANSWER_KEYS.values() if key.outline == outline), None)
    if not key:
        return _UNKNOWN
    if _has_sums(folder, key, report):
        return _by_sums(key)
    return Recognition(
        key,
        False,
        f"The known answers are of {key.repository}. This model has its shape, but may be a "
        f"fine-tune or another revision. {_NOT_COUNTED}",
    )


def _recognise_download(
    folder: Path, key: AnswerKey, origin: Origin, report: Report
) -> Recognition:
    if key.repository == DEMO or (key.revision and origin.revision.startswith(key.revision)):
        return Recognition(key, True, "The known answers are of these weights.")
    if not key.revision:
        return Recognition(
            key, True, "The known answers are of this repository, at a revision that is not known."
        )
    if _has_sums(folder, key, report):
        return _by_sums(key)
    return Recognition(
        key,
        False,
        f"The known answers are of another revision, {key.revision[:12]}. {_NOT_COUNTED}",
    )


def _by_sums(key: AnswerKey) -> Recognition:
    files = ", ".join(key.sums)
    return Recognition(
        key, True, f"The known answers are of {key.repository}, whose sums these have: {files}."
    )


def _has_sums(folder: Path, key: AnswerKey, report: Report) -> bool:
    with suppress(OSError):
        found = (file_sha256(locate(folder, name), report) == key.sums[name] for name in key.sums)
        return bool(key.sums) and all(found)
    return False
