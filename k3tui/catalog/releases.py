"""The released models, by their short names."""

from typing import NamedTuple

from k3tui.catalog import shapes
from k3tui.checkpoint.families.fields import Fields
from k3tui.units import GB, MB, TB


class Release(NamedTuple):
    repository: str
    size: float  # of its download, in bytes
    shape: Fields  # enough of its config.json to give every tensor's size
    mxfp4: bool = False  # whether its routed experts are MXFP4
    revision: str | None = None  # the commit to download, since a later config might be refused
    verified: bool = False  # whether k3tui has run on its published weights


def _qwen(
    name: str, repository: str, shape: Fields, size: float, fp8_size: float
) -> dict[str, Release]:
    """One of Qwen's releases in BF16, and its twin in block FP8."""
    return {
        name: Release(f"Qwen/{repository}", size, shape),
        f"{name}-fp8": Release(f"Qwen/{repository}-FP8", fp8_size, shape | shapes.BLOCK_FP8),
    }


STARTER_MODEL = "granite"  # the one to try after the demo
LAPTOP_MODEL = "gpt-oss-20b"  # the one for daily use on a laptop
RECOMMENDED = {  # smallest first, each with what it is good for
    "smollm2": "a tiny model, for a slow machine or a full disk",
    STARTER_MODEL: "a real model, for a quick first try",
    LAPTOP_MODEL: "a reasoning model, for daily use",
    "gpt-oss-120b": "a large reasoning model, for daily use",
}
RELEASES = {
    "smollm2": Release(
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        269 * MB,
        shapes.SMOLLM2,
        revision="12fd25f77366fa6b3b4b768ec3050bf629380bac",
        verified=True,
    ),
    "smollm2-1.7b": Release(
        "HuggingFaceTB/SmolLM2-1.7B-Instruct",
        3.42 * GB,
        shapes.SMOLLM2_LARGE,
        revision="31b70e2e869a7173562077fd711b654946d38674",
        verified=True,
    ),
    STARTER_MODEL: Release(
        "ibm-granite/granite-3.1-1b-a400m-instruct",
        2.67 * GB,
        shapes.GRANITE,
        revision="0da7a48b0276d500ce5922fd2b33944091fc6c09",
        verified=True,
    ),
    LAPTOP_MODEL: Release(
        "openai/gpt-oss-20b",
        13.76 * GB,
        shapes.gpt_oss(24, 32),
        mxfp4=True,
        revision="6cee5e81ee83917806bbde320786a8fb61efebee",
    ),
    "gpt-oss-120b": Release(
        "openai/gpt-oss-120b",
        65.249 * GB,
        shapes.gpt_oss(36, 128),
        mxfp4=True,
        revision="b5c939de8f754692c1647ca79fbf85e8c1e70f8a",
    ),
    "ling-tiny": Release(
        "inclusionAI/Ling-3.0-tiny",
        15.8 * GB,
        shapes.LING_TINY,
        revision="a2ee06c0f2de5b171701aee7f73f70a1da75483b",
    ),
    "qwen3-0.6b": Release("Qwen/Qwen3-0.6B", 1.5 * GB, shapes.qwen3(28, 1024, 3072, 16)),
    "qwen3-1.7b": Release("Qwen/Qwen3-1.7B", 4.06 * GB, shapes.qwen3(28, 2048, 6144, 16)),
    "qwen3-4b": Release("Qwen/Qwen3-4B", 8.04 * GB, shapes.qwen3(36, 2560, 9728, 32)),
    "qwen3-8b": Release("Qwen/Qwen3-8B", 16.38 * GB, shapes.qwen3(36, 4096, 12288, 32)),
    "qwen3-14b": Release("Qwen/Qwen3-14B", 29.54 * GB, shapes.qwen3(40, 5120, 17408, 40)),
    "qwen3-32b": Release("Qwen/Qwen3-32B", 65.52 * GB, shapes.qwen3(64, 5120, 25600, 64)),
    **_qwen("qwen3-30b", "Qwen3-30B-A3B", shapes.QWEN3_30B, 61.1 * GB, 31.2 * GB),
    **_qwen(
        "qwen3-30b-2507", "Qwen3-30B-A3B-Instruct-2507", shapes.QWEN3_30B_LONG, 61.1 * GB, 31.2 * GB
    ),
    **_qwen(
        "qwen3-coder-30b",
        "Qwen3-Coder-30B-A3B-Instruct",
        shapes.QWEN3_30B_LONG,
        61.1 * GB,
        31.2 * GB,
    ),
    **_qwen("qwen3-235b", "Qwen3-235B-A22B", shapes.QWEN3_235B, 470 * GB, 236 * GB),
    **_qwen("qwen3.5-27b", "Qwen3.5-27B", shapes.QWEN35_27B, 55.6 * GB, 30.9 * GB),
    **_qwen("qwen3.5-35b", "Qwen3.5-35B-A3B", shapes.QWEN35_35B, 71.9 * GB, 37.5 * GB),
    **_qwen("qwen3.5-122b", "Qwen3.5-122B-A10B", shapes.QWEN35_122B, 250 * GB, 127 * GB),
    **_qwen("qwen3.5-397b", "Qwen3.5-397B-A17B", shapes.QWEN35_397B, 807 * GB, 406 * GB),
    **_qwen("qwen3.6-27b", "Qwen3.6-27B", shapes.QWEN35_27B, 55.6 * GB, 30.9 * GB),
    **_qwen("qwen3.6-35b", "Qwen3.6-35B-A3B", shapes.QWEN35_35B, 71.9 * GB, 37.5 * GB),
    "kimi-linear": Release("moonshotai/Kimi-Linear-48B-A3B-Instruct", 98 * GB, shapes.KIMI_LINEAR),
    "ling-flash": Release("inclusionAI/Ling-3.0-flash", 255 * GB, shapes.LING_FLASH),
    "kimi-k3": Release(
        "moonshotai/Kimi-K3",
        1.56 * TB,
        shapes.KIMI_K3,
        mxfp4=True,
        revision="c5d1dd4c428bd1ce8b88c5044f3b6ccde9e3b721",
    ),
    "kimi-k3.1": Release(
        "moonshotai/Kimi-K3.1-Pro",
        1.56 * TB,
        shapes.KIMI_K31,
        mxfp4=True,
        revision="80aff651e9b2d2f5b9f70f92a0a7a77054418e16",
    ),
}


class DraftRelease(NamedTuple):
    repository: str
    revision: str  # pinned, since its weights have been replaced before
    target: str  # the release that it drafts for
    size: float
    licensed: bool = True  # whether its model card names a licence


DRAFT_RELEASES = {
    "kimi-k3-draft": DraftRelease(
        "RadixArk/Kimi-K3-DSpark",
        "3c5bac301d9cf392706189d82ed947feca6c2f0f",
        "kimi-k3",
        4.5 * GB,
        licensed=False,
    ),
    "kimi-k3.1-draft": DraftRelease(
        "LithosAI/Kimi-K3.1-Pro-DSpark",
        "d791d217d1cc679e07877721761bfcc09d70d514",
        "kimi-k3.1",
        4.5 * GB,
    ),
}


def repository_of(name: str) -> str:
    """The repository id for a short name. Any other name is returned as it is."""
    known = RELEASES.get(name.lower()) or DRAFT_RELEASES.get(name.lower())
    return known.repository if known else name


def release_name(name: str) -> str | None:
    """A known release's short name, given either that or its repository id."""
    return next((n for n, r in RELEASES.items() if r.repository == repository_of(name)), None)


def draft_release_of(name: str) -> DraftRelease | None:
    return next((d for d in DRAFT_RELEASES.values() if d.repository == repository_of(name)), None)


def pinned_revision(name: str) -> str | None:
    """The commit at which a released model is downloaded by default, if it has one."""
    release = release_name(name)
    return RELEASES[release].revision if release else None
