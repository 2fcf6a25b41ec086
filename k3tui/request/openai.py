"""Translates a request in OpenAI's JSON, or a dialect of it, into a layer of request fields."""

import difflib
import json
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from typing import Annotated, Any, Literal

import msgspec

from k3tui.errors import UsageError
from k3tui.request.layers import FIELDS
from k3tui.units import suggest
from k3tui.validation import checked

_Fields = Iterator[tuple[str, Any]]

_SYNONYMS = {
    **dict.fromkeys(["max_tokens", "max_completion_tokens"], "gen"),
    **dict.fromkeys(["max_new_tokens", "max_output_tokens"], "gen"),
    "conversations": "messages",
    "repeat_penalty": "repetition_penalty",
    "stop_sequences": "stop",
    "stop_token_ids": "stop_ids",
    "thinking_token_budget": "thinking_budget",
}
# These cannot change the answer.
_IGNORED = {
    *("id", "metadata", "model", "prompt_cache_key", "safety_identifier"),
    *("service_tier", "store", "stream", "stream_options", "user"),
}
_EMPTY: tuple[object, ...] = ("", [], {})
# These change the answer at OpenAI, or in vLLM, llama.cpp or SGLang. Each is refused, unless it has
# one of the values that turn it off.
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    # Sampling
    **dict.fromkeys(["typical_p", "typ_p", "tfs_z", "guidance_scale"], (1,)),
    **dict.fromkeys(["mirostat", "top_a", "dry_multiplier", "xtc_probability"], (0,)),
    **dict.fromkeys(["dynatemp_range", "no_repeat_ngram_size"], (0,)),
    **dict.fromkeys(["top_n_sigma", "adaptive_target"], (0, -1)),
    **dict.fromkeys(["best_of", "n_cmpl", "num_beams", "length_penalty"], (1,)),
    "min_keep": (0, 1),
    "repeat_last_n": (-1,),
    "penalize_nl": (True,),
    "use_beam_search": (False,),
    **dict.fromkeys(["temp", "options", "generation_config", "extra_body"], _EMPTY),
    **dict.fromkeys(["samplers", "sampling_params", "logits_processors"], _EMPTY),
    **dict.fromkeys(["custom_logit_processor", "custom_params", "vllm_xargs"], _EMPTY),
    # Constraints
    **dict.fromkeys(["bad_words", "allowed_token_ids", "functions", "function_call"], _EMPTY),
    **dict.fromkeys(["grammar", "ebnf", "regex", "json_schema", "format"], _EMPTY),
    **dict.fromkeys(["guided_json", "guided_regex", "guided_choice", "guided_grammar"], _EMPTY),
    **dict.fromkeys(["guided_whitespace_pattern", "structural_tag", "structured_outputs"], _EMPTY),
    # Where the reply ends
    **dict.fromkeys(["min_tokens", "min_new_tokens", "n_indent"], (0,)),
    "t_max_predict_ms": (0, -1),
    **dict.fromkeys(["stop_regex", "repetition_detection"], _EMPTY),
    **dict.fromkeys(["include_stop_str_in_output", "no_stop_trim"], (False,)),
    # The prompt and the model
    **dict.fromkeys(["chat_template", "documents", "suffix", "truncate_prompt_tokens"], _EMPTY),
    **dict.fromkeys(["prompt_embeds", "input_ids", "input_embeds", "mm_processor_kwargs"], _EMPTY),
    **dict.fromkeys(["image_data", "audio_data", "video_data", "media_io_kwargs"], _EMPTY),
    **dict.fromkeys(["lora", "lora_path", "session_params", "web_search_options"], _EMPTY),
    **dict.fromkeys(["instructions", "system_prompt"], _EMPTY),
    "verbosity": ("medium",),
    # What is returned
    "modalities": (["text"],),
    **dict.fromkeys(["audio", "moderation", "prompt_logprobs", "logprob_token_ids"], _EMPTY),
    "n_probs": (0,),
    "reasoning_format": ("auto", "deepseek"),
    **dict.fromkeys(["echo", "post_sampling_probs", "return_tokens_as_token_ids"], (False,)),
    **dict.fromkeys(["return_token_ids", "return_hidden_states"], (False,)),
    **dict.fromkeys(["skip_special_tokens", "include_reasoning", "separate_reasoning"], (True,)),
    "parse_tool_calls": (True,),
}
_PROMPT_SWITCHES = ("add_generation_prompt", "add_special_tokens", "continue_final_message")
_MAX_FIELDS = 256
_MIN_SIMILARITY = 0.86  # of a misspelling to its field: `max_token` has it, and `prompt_id` has not
_ROUTES = ("/v1/chat/completions", "/v1/completions")


class _Thinking(msgspec.Struct, forbid_unknown_fields=True):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: Any = None
    display: str | None = None  # the whole reasoning is returned, whatever this is


class _Reasoning(msgspec.Struct, forbid_unknown_fields=True):
    effort: str | None = None
    enabled: bool | None = None
    max_tokens: Any = None
    exclude: bool | None = None
    summary: str | None = None  # the whole reasoning is returned in its place
    generate_summary: str | None = None
    context: Literal["auto", "current_turn", "all_turns"] | None = None


class _TemplateOptions(msgspec.Struct, forbid_unknown_fields=True):
    enable_thinking: bool | None = None
    thinking: bool | None = None
    preserve_thinking: bool | None = None


def parse_json(text: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        line = f"line {error.lineno}, " if "\n" in text.strip() else ""
        raise UsageError(f"Not valid JSON: {error.msg} at {line}column {error.colno}.") from None
    except (ValueError, RecursionError):
        raise UsageError("Not usable JSON: it nests too deeply, or has a huge number.") from None


def unwrap(line: dict[str, Any]) -> dict[str, Any]:
    """The request in a line of OpenAI's batch format, with its id; any other line as it is."""
    body = line.get("body")
    if not isinstance(body, dict):
        return {"id" if key == "custom_id" else key: value for key, value in line.items()}
    if line.get("url") not in (None, *_ROUTES):
        raise UsageError(f"url is {line['url']!r}, but should be {' or '.join(_ROUTES)}.")
    return unwrap({k: v for k, v in line.items() if k not in ("body", "method", "url")}) | body


def layer_from_json(request: dict[str, Any], *, strict: bool = True) -> dict[str, Any]:
    """The fields of a JSON request, under the names that `build_request` takes. Null is absent.

    A field that is known to change other servers' answers is refused. So is an unknown one, if
    `strict` or if it looks like a misspelling.
    """
    if len(request) > _MAX_FIELDS:
        raise UsageError(f"A request may have up to {_MAX_FIELDS} fields. Take some out.")
    given = {key: value for key, value in request.items() if value is not None}
    for key, off in _UNSUPPORTED.items():
        if key in given and given.pop(key) not in off:
            raise _unsupported(key)
    _check_prefix_switches(given)
    # vLLM adds BOS to a text but not to a chat, whose template has it. Ids are taken as they are.
    adds_bos = "messages" not in given
    if given.pop("add_special_tokens", adds_bos) != adds_bos and not isinstance(
        given.get("prompt"), list
    ):
        raise _unsupported("add_special_tokens")
    if given.get("logprobs") is True and "top_logprobs" in given:
        del given["logprobs"]
    elif given.get("logprobs") is False and given.get("top_logprobs") == 0:
        del given["top_logprobs"]
    layer: dict[str, Any] = {}
    spellings: dict[str, str] = {}
    for key, value in given.items():
        for name, translated in _translate(key, value):
            if name in FIELDS:
                # Compared as lists, in which NaN equals itself and is left for the field's check.
                if [layer.setdefault(name, translated)] != [translated]:
                    both = f"{spellings[name]} and {key}"
                    if spellings[name] == key:
                        both = f"The fields of {key}"
                    raise UsageError(f"{both} disagree. Give only one of them.")
                spellings[name] = key
            elif meant := _misspelt_field(name[:40]):
                raise UsageError(f"There is no field {name[:40]!r}. Did you mean {meant}?")
            elif strict:
                raise UsageError(f"There is no field {name[:40]!r}. {suggest(name, FIELDS)}")
    return layer


def unknown_fields(request: dict[str, Any]) -> list[str]:
    """The names that `layer_from_json` passes over unless it is `strict`."""
    known = {*FIELDS, *_SYNONYMS, *_TRANSLATIONS, *_IGNORED, *_UNSUPPORTED, *_PROMPT_SWITCHES}
    return [name for name, value in request.items() if name not in known and value is not None]


@lru_cache(_MAX_FIELDS)  # each prompt of a request has the same fields
def _misspelt_field(name: str) -> str | None:
    """The field that a name is close to, whatever its case and its separators."""
    fields = {_letters(field): field for field in (*FIELDS, *_SYNONYMS, *_TRANSLATIONS)}
    close = difflib.get_close_matches(_letters(name), fields, 1, _MIN_SIMILARITY)
    return fields[close[0]] if close else None


def _letters(name: str) -> str:
    return "".join(filter(str.isalnum, name.lower()))


def _unsupported(key: str) -> UsageError:
    return UsageError(f"{key} is not supported, and would change the answer. Take it out.")


def _check_prefix_switches(given: dict[str, Any]) -> None:
    """Takes out vLLM's two switches for an assistant prefix, which must agree with the messages."""
    match given.get("messages"):
        case [*_, {"role": "assistant"}]:
            has_prefix = True
        case _:
            has_prefix = False
    switches = {"add_generation_prompt": not has_prefix, "continue_final_message": has_prefix}
    for key, value in switches.items():
        if given.pop(key, value) != value:
            raise UsageError(
                f"{key} is not supported with that value: a last message is continued if it is "
                "the assistant's, and answered if not. Take it out."
            )


def _translate(key: str, value: Any) -> _Fields:
    if key in _TRANSLATIONS:
        yield from _TRANSLATIONS[key](value)
    elif key not in _IGNORED:
        yield _SYNONYMS.get(key, key), value


def _prompt(value: Any) -> _Fields:
    yield "ids" if isinstance(value, list) else "prompt", value


def _logprobs(value: Any) -> _Fields:
    if value is not False:
        yield "logprobs", 0 if value is True else value


def _effort(value: Any) -> _Fields:
    yield ("no_think", True) if value == "none" else ("thinking_effort", value)


def _enable_thinking(value: Any) -> _Fields:
    yield "no_think", not checked("enable_thinking", value, Annotated[bool, "true or false"])


def _reasoning(value: Any) -> _Fields:
    hint = Annotated[_Reasoning, "an object with effort, enabled or max_tokens"]
    reasoning = checked("reasoning", value, hint)
    if reasoning.exclude:
        raise _unsupported("reasoning.exclude")
    if reasoning.effort is not None:
        yield from _effort(reasoning.effort)
    if reasoning.enabled is not None:
        yield "no_think", not reasoning.enabled
    if reasoning.max_tokens is not None:
        yield "thinking_budget", reasoning.max_tokens
    if reasoning.context not in (None, "auto"):
        yield "preserve_thinking", reasoning.context == "all_turns"


def _limit(name: str, value: Any) -> _Fields:
    """One of llama.cpp's limits, which -1 leaves at its default."""
    if value != -1:
        yield name, value


def _thinking(value: Any) -> _Fields:
    wanted = '{"type": "enabled"} or {"type": "disabled"}, perhaps with budget_tokens'
    thinking = checked("thinking", value, Annotated[_Thinking, wanted])
    yield "no_think", thinking.type == "disabled"
    if thinking.budget_tokens is not None:
        yield "thinking_budget", thinking.budget_tokens


def _template_options(value: Any) -> _Fields:
    wanted = "an object with nothing but enable_thinking or preserve_thinking"
    options = checked("chat_template_kwargs", value, Annotated[_TemplateOptions, wanted])
    for thinks in (options.enable_thinking, options.thinking):
        if thinks is not None:
            yield "no_think", not thinks
    if options.preserve_thinking is not None:
        yield "preserve_thinking", options.preserve_thinking


_TRANSLATIONS: dict[str, Callable[[Any], _Fields]] = {
    "chat_template_kwargs": _template_options,
    "enable_thinking": _enable_thinking,
    "logprobs": _logprobs,
    "n_predict": partial(_limit, "gen"),
    "prompt": _prompt,
    "reasoning": _reasoning,
    "reasoning_budget_tokens": partial(_limit, "thinking_budget"),
    "reasoning_effort": _effort,
    "thinking": _thinking,
    "thinking_budget_tokens": partial(_limit, "thinking_budget"),
    "top_logprobs": _logprobs,
}
