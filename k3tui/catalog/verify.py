"""Finds the files of a model that must be fetched again, without the network."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from k3tui.awake import keep_awake
from k3tui.catalog.find import holds_draft_model
from k3tui.catalog.pack_check import check_pack, compare_pack
from k3tui.catalog.pack_location import find_pack
from k3tui.catalog.sums import checked_sha256, identity_of, stored_sums
from k3tui.catalog.zeros import allowed_zeros
from k3tui.checkpoint.checkpoint import Checkpoint, read_span
from k3tui.checkpoint.config import read_config
from k3tui.checkpoint.draft_model import DraftCheckpoint
from k3tui.checkpoint.experts import BIASES, MXFP4, SCALES, VALUES
from k3tui.checkpoint.file_sums import Stamp, remember_sum
from k3tui.checkpoint.headers import DamagedError, read_header
from k3tui.checkpoint.identity import Identity
from k3tui.checkpoint.links import locate
from k3tui.checkpoint.shards import list_shards, vision_shards
from k3tui.checkpoint.vision_encoder import has_vision_encoder, open_vision_encoder
from k3tui.engine.packs import open_pack
from k3tui.engine.trunk import cut_trunk
from k3tui.engine.zeros import AllowedZeros
from k3tui.errors import K3Error, ModelError, ReadError
from k3tui.reporter import Report
from k3tui.tokenizer import Tokenizer, vocabulary_file
from k3tui.units import plural

_SAMPLE_BYTES = 4096


@dataclass
class Findings:
    """What is wrong with a model's files, and which checks were made."""

    bad_files: dict[Path, str] = field(default_factory=dict)  # each with what is wrong with it
    other_problems: list[str] = field(default_factory=list)
    checked: list[str] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)  # which are no problem


@keep_awake()
def verify(
    folder: Path, *, deep: bool, layers: int | None, allow_zeros: bool, report: Report
) -> Findings:
    """Checks a model's headers, shapes and pack. `deep` also reads and checks the contents.

    The sums that it computes are remembered, and identify the weights from then on.
    """
    findings = Findings()
    config = read_config(folder / "config.json").first_layers(layers)
    shards = [locate(folder, name) for name in list_shards(folder, config)]
    for done, path in enumerate(shards):
        report("Reading headers", done / len(shards))
        try:
            read_header(path)
        except DamagedError as error:
            findings.bad_files[path] = error.reason
    findings.checked.append(f"the headers and sizes of {plural(len(shards), 'shard')}")
    if deep:
        _check_sums(folder, findings, report)
    try:
        tokenizer = Tokenizer(folder) if vocabulary_file(folder) else None
        if tokenizer:
            findings.checked.append("the tokenizer")
        if holds_draft_model(folder):
            DraftCheckpoint(folder)
            findings.checked.append("every tensor's shape")
            return findings
        checkpoint = Checkpoint(folder, layers=layers)
        findings.notices = checkpoint.notices
        identity = identity_of(checkpoint, report)
        if deep and not findings.bad_files:
            identity.hash_all(report)
    except DamagedError as error:
        findings.bad_files.setdefault(error.path, error.reason)
        return findings
    except (ModelError, ReadError) as error:
        findings.other_problems.append(str(error))
        return findings
    zeros = allowed_zeros(checkpoint, tokenizer, allow_zeros, identity)
    for path, reason in _find_bad_values(checkpoint, deep, zeros, report):
        findings.bad_files.setdefault(path, reason)
    if deep:
        findings.checked.append("every tensor's shape, and every matrix for zeros")
    else:
        findings.checked.append("every tensor's shape")
    _check_pack(checkpoint, identity, deep, findings, report)
    if has_vision_encoder(folder / "config.json"):
        _check_vision_encoder(checkpoint, findings)
    return findings


def _check_vision_encoder(checkpoint: Checkpoint, findings: Findings) -> None:
    """Checks the vision encoder's shapes, if any of its shards has been downloaded."""
    folder = checkpoint.folder
    try:
        if any(locate(folder, name).exists() for name in vision_shards(folder, checkpoint.config)):
            open_vision_encoder(checkpoint)
            findings.checked.append("the vision encoder's shapes")
    except DamagedError as error:
        findings.bad_files.setdefault(error.path, error.reason)
    except ModelError as error:
        findings.other_problems.append(str(error))


def _check_sums(folder: Path, findings: Findings, report: Report) -> None:
    sums = {path: s for path, s in stored_sums(folder).items() if path not in findings.bad_files}
    total = sum(path.stat().st_size for path in sums if path.exists())
    done = 0

    def advance(count: int) -> None:
        nonlocal done
        done += count
        report("Checking sums", done / total)

    for path, stated in sums.items():
        try:
            stamp = Stamp.of(path)
            if sha256 := checked_sha256(path, stated, advance):
                remember_sum(stamp.key, sha256)
            else:
                findings.bad_files[path] = "does not match its sum"
        except OSError as error:
            findings.bad_files[path] = f"cannot be read: {error.strerror}"
    findings.checked.append(plural(len(sums), "sum") if sums else "no sums (none are stored)")


def _find_bad_values(
    checkpoint: Checkpoint, deep: bool, allowed: AllowedZeros, report: Report
) -> Iterator[tuple[Path, str]]:
    """Yields each file that has a matrix of zeros or a NaN scale, with what is wrong.

    With `deep` it reads all scales, and the start of each tile and of each matrix of an expert.
    Without, it reads only the last scales and the last matrix of each file.
    """
    spans = [(*span, False) for span in cut_trunk(checkpoint).spans.tolist()]
    for layer, storage in zip(checkpoint.experts, checkpoint.expert_storage, strict=True):
        mxfp4 = storage is not None and storage.format == MXFP4
        values = layer[:, VALUES:SCALES].reshape(-1, 3).tolist()
        scales = layer[:, SCALES:BIASES].reshape(-1, 3).tolist()
        spans += [(*span, False) for span in values]
        spans += [(*span, mxfp4) for span in scales if span[2]]
    spans.sort()
    if not deep:
        last_of_each_kind = {(span[0], span[3]): span for span in spans}
        spans = list(last_of_each_kind.values())
    for done, (file, offset, size, is_scale) in enumerate(spans):
        report("Looking for zeros and NaN scales", done / len(spans))
        path = checkpoint.paths[file]
        try:
            data = read_span(
                path, offset, size if is_scale else min(size, _SAMPLE_BYTES), "", keep=False
            )
            zeros = not data.strip(b"\0") and not allowed.cover(path, offset, size)
            if zeros and not read_span(path, offset, size, "", keep=False).strip(b"\0"):
                yield path, f"has only zeros in {checkpoint.name_at(file, offset)}"
            elif is_scale and 255 in data:
                yield path, f"has a NaN scale in {checkpoint.name_at(file, offset)}"
        except K3Error:
            yield path, f"cannot be read at {checkpoint.name_at(file, offset)}"


def _check_pack(
    checkpoint: Checkpoint, identity: Identity, deep: bool, findings: Findings, report: Report
) -> None:
    folder = find_pack(checkpoint)
    if not folder:
        return
    try:
        pack = open_pack(checkpoint, folder)
        if deep:
            compare_pack(checkpoint, pack, report)
        else:
            check_pack(checkpoint, identity, pack, report)
        findings.checked.append("the pack")
    except K3Error as error:
        findings.other_problems.append(str(error))
