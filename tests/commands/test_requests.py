"""Requests as other programs write them give what our own flags give, or are refused by name."""

import json
import subprocess

import pytest
from helpers import DEMO, K3, spawn

from k3tui import Job
from k3tui.config import config_path, load_settings
from k3tui.errors import UsageError
from k3tui.request.layers import FIELDS, amend_request, build_request
from k3tui.request.openai import layer_from_json
from k3tui.sessions.store import SessionStore

TOOL = {"type": "function", "function": {"name": "time"}}
ASK = [{"role": "user", "content": "Who found the ring?"}]
ASKED = ("--chat", "--prompt", "Who found the ring?")
THEN = {"role": "user", "content": "Where?"}
SAME = ("prompt_ids", "generated_ids", "generated_text", "finish_reason", "gen", "chat")


def essence(result):
    return (
        [result[key] for key in SAME],
        result["sampling"] | {"seed": 0},
        "prompt_logprobs" in result,
    )


@pytest.fixture
def from_file(result, tmp_path):
    def run(request, *flags):
        (tmp_path / "request").write_text(json.dumps(request))
        return result(DEMO, "--messages", "request", *flags)

    return run


@pytest.fixture
def batch(cli, tmp_path):
    def run(text, *flags):
        (tmp_path / "jobs").write_text(text if isinstance(text, str) else json.dumps(text))
        ended = cli("run", DEMO, "--batch", "jobs", *flags)
        assert ended.status == 0, ended.err
        return [json.loads(line) for line in ended.out.splitlines()]

    return run


@pytest.mark.parametrize(
    ("fields", "flags"),
    [
        (
            {"temperature": 0.9, "seed": 3, "model": "x", "stream": True},
            "--temperature 0.9 --seed 3",
        ),
        ({"top_p": 0.5, "min_p": 0.1, "seed": 3.0}, "--top-p 0.5 --min-p 0.1 --seed 3"),
        ({"temperature": None, "top_k": -1, "greedy": True, "seed": -1, "tools": []}, ""),
        ({"response_format": {"type": "text"}, "tool_choice": "auto"}, ""),
        (
            {"presence_penalty": 1, "logit_bias": {"44": 9}},
            "--presence-penalty 1 --logit-bias 44=9",
        ),
        ({"reasoning_effort": "low"}, "--thinking-effort low"),
        ({"chat_template_kwargs": {"enable_thinking": False}}, "--no-think"),
        ({"thinking": {"type": "disabled"}, "stop": "e"}, "--no-think --stop e"),
        ({"thinking": {"type": "enabled", "budget_tokens": 1}}, "--thinking-budget 1"),
        ({"system": [{"type": "text", "text": "Brief."}]}, "--system Brief."),
        ({"logprobs": True, "top_logprobs": 2}, "--logprobs 2"),
    ],
)
def test_a_whole_request(fields, flags, from_file, batch, result):
    expected = essence(result(DEMO, *ASKED, "--gen", 5, *flags.split()))
    request = {"messages": ASK, "max_completion_tokens": 5.0, **fields}
    assert essence(from_file(request)) == expected
    (line,) = batch(
        {"custom_id": "a", "method": "POST", "url": "/v1/chat/completions", "body": request}
    )
    assert essence(line) == expected and line["id"] == "a"


def test_a_flag_wins_over_the_file_and_a_line_over_a_flag(from_file, batch):
    assert from_file({"messages": ASK, "max_tokens": 5}, "--gen", 2)["gen"] == 2
    lines = '{"prompt": "A", "gen": null}\n\n{"prompt": "A", "gen": 4}'
    assert [(line["id"], line["gen"]) for line in batch(lines, "--gen", 3)] == [(1, 3), (3, 4)]


@pytest.mark.parametrize(
    "reply",
    [
        {"role": "assistant", "thinking": "Hm.", "content": "She."},
        {"role": "assistant", "content": "<think>Hm.</think>She."},
        {"role": "assistant", "content": "<think>\nHm.\n</think>\n\nShe."},
        {
            "role": "assistant",
            "content": [{"type": "thinking", "thinking": "Hm."}, {"text": "She."}],
        },
        {"role": "assistant", "content": [{"type": "reasoning", "text": "Hm."}, "She."]},
        {"from": "gpt", "value": "<think>Hm.</think>She."},
    ],
)
def test_the_spellings_of_reasoning(reply, from_file):
    clean = {"role": "assistant", "reasoning_content": "Hm.", "content": "She."}
    ids = [from_file([*ASK, one, THEN], "--gen", 0)["prompt_ids"] for one in (clean, reply)]
    assert ids[0] == ids[1]


def test_sharegpt_and_the_developer_role(from_file, batch, result):
    expected = result(DEMO, *ASKED, "--system", "Brief.", "--gen", 0)["prompt_ids"]
    turns = [{"from": "system", "value": "Brief."}, {"from": "human", "value": ASKED[-1]}]
    assert batch({"conversations": turns}, "--gen", 0)[0]["prompt_ids"] == expected
    for request in ({"conversations": turns}, [{"role": "developer", "content": "Brief."}, *ASK]):
        assert from_file(request, "--gen", 0)["prompt_ids"] == expected


def test_a_json_array_is_a_batch(batch):
    jobs = json.dumps([{"id": "a", "prompt": "Once"}, {"prompt": [5, 6]}], indent=1)
    assert [line["id"] for line in batch(f"\n{jobs}")] == ["a", 2]


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"tools": [{"type": "function"}]}, "Tool 1 is {'type': 'function'}, but should be"),
        ({"tools": [{"type": "web_search", "function": {"name": "a"}}]}, "Tool 1 is"),
        ({"tools": [TOOL, TOOL]}, "Two tools are named 'time'"),
        ({"tools": [TOOL | {"x": json.loads("[" * 200 + "]" * 200)}]}, "nests more than"),
        ({"tools": [TOOL | {"x": float("nan")}]}, "nothing but JSON"),
        ({"tool_choice": "required"}, "there are no tools"),
        ({"tools": [TOOL], "tool_choice": TOOL | {"function": {"name": "tim"}}}, "not in tools"),
        ({"messages": [*ASK, {"role": "tool", "content": "9"}]}, "answers no call"),
        ({"messages": [*ASK, {"role": "assistant", "tool_calls": [TOOL]}]}, "each result"),
        ({"messages": [{"role": "user", "tool_calls": [TOOL]}]}, "Only the role 'assistant'"),
        ({"messages": [{"role": "system", "tools": [TOOL]}, *ASK]}, "add to the request's"),
        ({"response_format": {"type": "json_schema"}}, "response_format is {'type'"),
        ({"typical_p": 0.5}, "typical_p is not supported"),
        ({"typical": 0.5}, "no field 'typical'"),
        ({"chat_template_kwargs": {"date": 1}}, "nothing but enable_thinking"),
        ({"max_tokens": 6.5}, "6.5, but should be a whole number"),
        ({"max_tokens": 5, "gen": 6}, "max_tokens and gen disagree"),
        ({"stop": ""}, "stop is [''], but should be"),
        ({"logit_bias": {"a": 1}}, "a table of token ids"),
        ({"reasoning_effort": "utmost"}, "not a thinking effort"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "data URL"),
    ],
)
def test_what_cannot_be_honoured_is_named(fields, words, cli, tmp_path):
    (tmp_path / "request").write_text(json.dumps({"messages": ASK, **fields}))
    for flag in ("--messages", "--batch"):
        ended = cli("run", DEMO, flag, "request")
        assert ended.status == 2 and words in ended.err


def test_samples(result, cli, batch):
    sampled = ("--prompt", "The king", "--temperature", 1, "--gen", 5, "--spec", 0)
    each = [result(DEMO, *sampled, "--seed", seed)["generated_text"] for seed in (1, 2, 3)]
    out = result(DEMO, *sampled, "--seed", 1, "--n", 3)
    assert [sample["generated_text"] for sample in out["samples"]] == each
    assert sum(sweep["positions"] for sweep in out["sweeps"]) == len(out["prompt_ids"]) + 3 * 4
    assert cli("run", DEMO, *sampled, "--seed", 1, "--n", 3).out == "\n".join(each)
    lines = batch({"prompt": "The king", "n": 3, "seed": 1}, *sampled[2:])
    assert [(line["sample"], line["generated_text"]) for line in lines] == list(enumerate(each))


def test_scores_have_the_bytes_of_their_tokens(result):
    out = result(DEMO, "--prompt", "灯塔", "--gen", 0, "--logprobs", 1)
    first = "灯".encode()[:1]
    assert (
        first + b"".join(bytes(s["bytes"]) for s in out["prompt_logprobs"][1:]) == "灯塔".encode()
    )


def test_an_imported_chat_keeps_its_turns_and_its_ids(from_file):
    messages = [*ASK, {"role": "assistant", "content": "She.", "reasoning": "Hm."}, THEN]
    out = from_file({"system": "Brief.", "messages": messages}, "--gen", 3, "--session", "ring")
    first, second = SessionStore().read(1).path
    assert (first.prompt, first.reasoning, first.answer) == (ASKED[-1], "Hm.", "She.")
    assert (second.prompt, second.setup.system) == ("Where?", "Brief.")
    ids = [turn.prompt_ids + [token.id for token in turn.tokens] for turn in (first, second)]
    assert ids[0] + ids[1] == out["full_ids"]


def test_piped_text_is_mentioned_and_left_for_the_next_reader(tmp_path):
    (tmp_path / "text").write_text("The mill burned.")
    with (tmp_path / "text").open() as text:
        assert "--prompt-file -" in spawn("run", K3, "--ids", 1, stdin=text).communicate()[1]
        assert text.read() == "The mill burned."
    silent = spawn("run", K3, "--ids", 1, stdin=subprocess.PIPE)
    assert "--prompt-file" not in silent.stderr.read()


def test_nan_gets_the_message_that_infinity_gets(demo):
    def refusal(name, value):
        body = json.loads(f'{{"messages": {json.dumps(ASK)}, "{name}": {value}}}')
        with pytest.raises(UsageError) as raised:
            Job.from_request(demo, build_request(layer_from_json(body), model=demo))
        return str(raised.value)

    for name in (*FIELDS, "max_tokens", "top_logprobs", "reasoning_effort", "n_predict"):
        for shape in ("X", "[X]", '{"1": X}'):
            infinity = refusal(name, shape.replace("X", "Infinity"))
            assert refusal(name, shape.replace("X", "NaN")) == infinity.replace("inf", "nan")


def test_nan_in_a_file_is_a_usage_error(cli, tmp_path):
    (tmp_path / "request").write_text(json.dumps({"messages": ASK, "temperature": float("nan")}))
    for flag in ("--messages", "--batch"):
        ended = cli("run", DEMO, flag, "request")
        assert ended.status == 2 and "temperature is nan, but should be" in ended.err
    config_path().parent.mkdir(parents=True, exist_ok=True)
    for key in ("temperature", "top_k", "max_tokens", "state_cap", "logit_bias.1"):
        config_path().write_text(f"{key} = nan")
        with pytest.raises(UsageError, match=f"{key.partition('.')[0]}.*nan"):
            load_settings()


@pytest.mark.parametrize(
    ("fields", "layer"),
    [
        ({"reasoning": {"effort": "none"}}, {"no_think": True}),
        (
            {"reasoning": {"effort": "low", "max_tokens": 5, "summary": "auto"}},
            {"thinking_effort": "low", "thinking_budget": 5},
        ),
        ({"reasoning": {"context": "all_turns"}}, {"preserve_thinking": True}),
        ({"thinking": {"type": "adaptive", "display": "omitted"}}, {"no_think": False}),
        ({"enable_thinking": False}, {"no_think": True}),
        ({"thinking_token_budget": 3, "n_predict": 4}, {"thinking_budget": 3, "gen": 4}),
        ({"n_predict": -1, "bad_words": [], "continue_final_message": False, "new": 1}, {}),
    ],
)
def test_other_servers_fields_are_honoured(fields, layer):
    assert layer_from_json(fields, strict=False) == layer


@pytest.mark.parametrize(
    "fields",
    [
        {"bad_words": ["a"]},
        {"allowed_token_ids": [1]},
        {"truncate_prompt_tokens": 5},
        {"documents": [{"text": "a"}]},
        {"prompt_logprobs": 0},
        {"regex": "a+"},
        {"add_special_tokens": False, "prompt": "Once"},
        {"lora": [{"id": 0}]},
        {"reasoning": {"exclude": True}},
        {"continue_final_message": True},
        {"add_generation_prompt": True, "messages": [*ASK, {"role": "assistant", "content": "A"}]},
        {"chat_template_kwargs": {"enable_thinking": True, "thinking": False}},
    ],
)
def test_other_servers_fields_are_refused_by_name_where_unknown_ones_are_ignored(fields):
    with pytest.raises(UsageError, match=next(iter(fields))):
        layer_from_json(fields, strict=False)


def test_the_flags_for_an_assistant_prefix_must_agree_with_the_messages():
    messages = [*ASK, {"role": "assistant", "content": "Well"}]
    flags = {"add_generation_prompt": False, "continue_final_message": True}
    assert layer_from_json({"messages": messages} | flags) == {"messages": messages}
    for continues in (False, True):
        flags = {"add_generation_prompt": True, "continue_final_message": continues}
        with pytest.raises(UsageError, match="add_generation_prompt"):
            layer_from_json({"messages": messages} | flags)


def test_an_unfinished_job_honours_or_refuses_every_field(demo):
    saved = build_request({"logprobs": 1}, model=demo)
    assert amend_request(saved, {"logprobs": 1, "n": 1}, demo) == saved
    assert amend_request(saved, {"stop": ["a"]}, demo).stop == ("a",)
    others = {"allow_control": True, "tools": [TOOL], "image_tokens": 4, "score_prompt": False}
    for name, value in others.items():
        with pytest.raises(UsageError, match=f"--{name.replace('_', '-')} cannot change"):
            amend_request(saved, {name: value}, demo)


def test_image_files_are_counted_before_they_are_read(cli, vision_demo, tmp_path):
    with (tmp_path / "large.png").open("wb") as file:
        file.truncate(60_000_000)  # no image, so reading it would be another error
    images = ["--image", "large.png"] * 250
    ended = cli("run", vision_demo, "--prompt", "What?", "--memory", "2GB", *images)
    assert ended.status == 2 and "250 image files would take 15" in ended.err
