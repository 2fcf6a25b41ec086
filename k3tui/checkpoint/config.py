"""Reads `config.json` with the module of its family. No size has a default."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import msgspec

from k3tui.checkpoint.families import gpt_oss, granite, kimi, ling, llama, qwen3, qwen3_5, qwen3_moe
from k3tui.checkpoint.families.fields import (
    Ends,
    Fields,
    UnsupportedError,
    read,
    refuse_unsupported,
)
from k3tui.checkpoint.network import Config
from k3tui.errors import ModelError
from k3tui.files import read_model_json

__all__ = [
    "FAMILIES",
    "Config",
    "explaining",
    "is_draft_model",
    "read_config",
    "with_generation_config",
]

FAMILIES: dict[str | None, Callable[[Fields], Config]] = {
    "bailing_hybrid": ling.describe,
    "gpt_oss": gpt_oss.describe,
    "granitemoe": granite.describe,
    "kimi_k3": kimi.describe,
    "kimi_k31": kimi.describe,
    "kimi_linear": kimi.describe,
    "llama": llama.describe,
    "qwen3": qwen3.describe,
    "qwen3_5": qwen3_5.describe,
    "qwen3_5_moe": qwen3_5.describe,
    "qwen3_moe": qwen3_moe.describe,
    None: kimi.describe,  # as `k3tui bench --synthesise` writes it
}


def read_config(path: Path, source: str = "", *, untie: bool = False) -> Config:
    """Reads a model's config.json. Errors name `source`, if given, in place of the path.

    With `untie`, the head is a tensor of its own, whatever the file says.
    """
    fields = read_model_json(path, source)
    if untie:
        fields["tie_word_embeddings"] = False
    supported = (
        "k3tui runs Kimi, gpt-oss, Qwen3 to 3.6, Ling-3.0, Granite MoE and Llama as released: "
        "`k3tui models` lists them"
    )
    with explaining(source or path, supported):
        refuse_unsupported(
            fields,
            model_type=(tuple(FAMILIES), "another family of models"),
            quantization=((None,), "a quantised MLX conversion"),
        )
        return FAMILIES[fields.get("model_type")](fields)


def is_draft_model(fields: Fields) -> bool:
    return "dflash_config" in fields


@contextmanager
def explaining(source: Path | str, supported: str) -> Iterator[None]:
    """Turns errors in a config's fields into ModelErrors that name the file.

    `supported` is a sentence that says what k3tui does run.
    """
    try:
        yield
    except UnsupportedError as error:
        raise ModelError(
            f"{error.key} in {source} is {error.found}, which means {error.meaning}. {supported}."
        ) from None
    except msgspec.ValidationError as error:
        raise _invalid(source, error) from None


def with_generation_config(config: Config, folder: Path) -> Config:
    """The config with the stop ids of the folder's generation_config.json added."""
    path = folder / "generation_config.json"
    if not path.exists():
        return config
    try:
        ends = read(read_model_json(path), Ends)
    except msgspec.ValidationError as error:
        raise _invalid(path, error) from None
    return replace(config, stop_ids=config.stop_ids | ends.stop_ids)


def _invalid(source: Path | str, error: Exception) -> ModelError:
    name = source.name if isinstance(source, Path) else "config.json"
    return ModelError(f"{source} cannot be used: {error}. Fetch the model's own {name} again.")
