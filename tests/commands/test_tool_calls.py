"""Tool calls from end to end. The demo knows no tools, so a prefill leads it to a call's end."""

import json

import pytest
from helpers import DEMO
from parrot import PARROT, parrot

from k3tui import Chat, Finished, Job, Message, Model, Sampling, Token, Tokenizer, generate
from k3tui.errors import UsageError

SCHEMA = {"properties": {"id": {}, "logprob": {}}}  # which is not to be taken for a score
TOOLS = [{"type": "function", "function": {"name": "find", "parameters": SCHEMA}}]
ASK = {"role": "user", "content": "Who found the ring?"}
ALL_BUT_ITS_END = (
    'So.<|close|>response<|sep|><|open|>tools<|sep|><|open|>call tool="find" index="1"<|sep|>'
    '<|open|>argument key="what" type="string"<|sep|>ring<|close|>argument<|sep|><|close|>call'
)
FOUND = {"name": "find", "arguments": '{"what": "ring"}'}


@pytest.fixture
def asked():
    return {
        "messages": [ASK, {"role": "assistant", "content": ALL_BUT_ITS_END}],
        "logit_bias": {Tokenizer(DEMO).control("<|sep|>"): 100},
        **{"tools": TOOLS, "parallel_tool_calls": False, "allow_control": True, "no_think": True},
    }


def test_a_call_is_printed_and_its_result_follows_the_saved_state(asked, cli, result, tmp_path):
    (tmp_path / "request").write_text(json.dumps(asked))
    ended = cli("run", DEMO, "--messages", "request", "--save-state", "state", "--out", "out")
    first, call = json.loads((tmp_path / "out").read_text()), json.loads(ended.out)
    assert (call["type"], call["function"]) == ("function", FOUND)
    assert (first["tool_calls"], first["finish_reason"]) == ([call], "tool_calls")

    def go_on(messages, *flags):
        request = {"messages": messages, "tools": TOOLS, "no_think": True, "gen": 2}
        (tmp_path / "request").write_text(json.dumps(request))
        return result(DEMO, "--messages", "request", *flags)

    answer = {"role": "tool", "tool_call_id": call["id"], "content": "A goose."}
    followed = go_on([answer], "--load-state", "state")
    afresh = go_on([ASK, {"role": "assistant", "content": "So.", "tool_calls": [call]}, answer])
    texts = [Tokenizer(DEMO).decode(run["full_ids"][:-2]) for run in (followed, afresh)]
    assert texts[0] == texts[1] and followed["cached_tokens"] >= len(first["prompt_ids"])


def test_what_k3_was_told_of_one_reply_does_not_steer_the_next(result, tmp_path, monkeypatch):
    monkeypatch.setattr(Model, "predict_loading", lambda *_: 0)

    def ask(messages, *flags, **fields):
        request = {"messages": messages, "no_think": True, "gen": 0} | fields
        (tmp_path / "request").write_text(json.dumps(request))
        return result(DEMO, "--messages", "request", *flags)

    long = {"role": "user", "content": "Who found the ring? " * 6}
    steering = {"tool_choice": "none", "response_format": {"type": "json_object"}}
    first = ask([long], "--save-state", "state", **steering)
    assert Tokenizer(DEMO).decode(first["full_ids"]).count("The system is invoked") == 2
    followed = ask([ASK], "--load-state", "state")
    whole = ask([long, {"role": "assistant", "content": ""}, ASK], "--no-cache")
    assert followed["full_ids"] == whole["full_ids"]
    assert followed["logits_hash"] == whole["logits_hash"] and followed["cached_tokens"] > 32
    assert followed["seed"] == first["seed"]


def test_a_resumed_job_repeats_its_call_and_its_id(asked, demo):
    def job():
        return Job(
            demo,
            [Message(**message) for message in asked["messages"]],
            chat=Chat(False),
            sampling=Sampling(logit_bias=asked["logit_bias"]),
            allow_control=True,
            tools=TOOLS,
            max_tokens=3,
        )

    whole, cut = job(), job()
    deltas = [d for event in generate(whole) if isinstance(event, Token) for d in event.calls]
    (call,) = whole.tool_calls
    assert (deltas[0].name, "".join(d.arguments for d in deltas), deltas[0].id) == call
    events = generate(cut, drafts=0)
    next(event for event in events if isinstance(event, Token))
    events.close()
    cut.save("state")
    resumed = Job.resume(demo, demo.load_state("state"))
    list(generate(resumed))
    assert (resumed.tool_calls, resumed.finish_reason) == ([call], "length")


def test_a_batch_resumes_only_with_the_same_use_of_tools(asked, cli, tmp_path):
    def run(**changes):
        (tmp_path / "jobs").write_text(json.dumps(asked | changes))
        return cli("run", DEMO, "--batch", "jobs", "--out", "out")

    assert run().status == run().status == 0
    assert json.loads((tmp_path / "out").read_text())["tool_calls"][0]["function"] == FOUND
    assert "another parallel_tool_calls" in run(parallel_tool_calls=True).err


def test_tools_need_a_chat_and_no_session(asked, demo, cli, tmp_path):
    with pytest.raises(UsageError, match="Tools are for a chat"):
        Job(demo, "Once", tools=TOOLS)
    (tmp_path / "request").write_text(json.dumps(asked))
    ended = cli("run", DEMO, "--messages", "request", "--session", "Ring")
    assert ended.status == 2 and "cannot hold tools" in ended.err


@pytest.mark.parametrize(
    ("name", "limit", "answer", "texts", "reason"),
    [
        ("unclosed", 9, "", ["Ferry at 9"], "tool_calls"),
        ("unclosed", 2, "", [], "length"),
        ("stray-tag", 9, "Write <tool_call> first, then the JSON, and close it.", [], "stop"),
        ("special-in-args", 9, "", ["Turns open with <|im_start|> and a role."], "tool_calls"),
        ("tag-in-args", 5, "", ["End with </tool_call> please"], "length"),
        ("two-in-one", 9, "", ["Ferry", "Bus"], "tool_calls"),
        ("null-args", 9, "", [None], "tool_calls"),
        ("call-in-think", 9, "", ["Ferry at 9"], "tool_calls"),
    ],
)
def test_an_untidy_reply_loses_nothing(name, limit, answer, texts, reason):
    tools = json.loads((PARROT / "tools.json").read_text())["tools"]
    with Model(parrot(name)) as model:
        job = Job(model, [Message(**ASK)], chat=Chat(), tools=tools, max_tokens=limit)
        events = [event for event in generate(job) if isinstance(event, Token | Finished)]
    assert (job.text, job.finish_reason) == (answer, reason)
    assert [json.loads(call.arguments).get("text") for call in job.tool_calls] == texts
    if job.tool_calls:
        streamed = "".join(delta.arguments for event in events for delta in event.calls)
        assert streamed == "".join(call.arguments for call in job.tool_calls)


def test_a_stop_string_that_spells_a_special_token_ends_a_chat_s_reply(cli):
    ended = cli("run", parrot("next-turn"), "--chat", "--prompt", "Hi", "--stop", "<|im_start|>")
    assert (ended.status, ended.out.strip()) == (0, "Yes.")


def test_a_result_follows_a_saved_call_that_had_no_closing_tag(result, tmp_path):
    model = parrot("unclosed")
    request = json.loads((PARROT / "tools.json").read_text())
    first = result(model, "--messages", PARROT / "tools.json", "--save-state", "state")
    answer = {"role": "tool", "tool_call_id": first["tool_calls"][0]["id"], "content": "Noted."}
    (tmp_path / "request").write_text(json.dumps(request | {"messages": [answer]}))
    followed = result(model, "--messages", "request", "--load-state", "state", "--gen", 0)
    assert '"Ferry at 9"}}\n</tool_call><|im_end|>' in Tokenizer(model).decode(followed["full_ids"])


def test_k3_shows_an_undeclared_call_that_follows_an_answer(demo, monkeypatch):
    reply = f"{ALL_BUT_ITS_END}<|sep|><|close|>tools<|sep|><|close|>message<|sep|><|end_of_msg|>"
    ids = demo.tokenizer.encode(reply, allow_control=True)
    job = Job(demo, [Message(**ASK)], chat=Chat(False), max_tokens=None)
    script = [*job.prompt_ids, *ids]
    monkeypatch.setattr(Sampling, "draw", lambda _self, _logits, _seed, position: script[position])
    list(generate(job))
    assert (job.generated_ids, job.finish_reason) == (ids, "stop")
    assert job.text.startswith("So.") and 'tool="find"' in job.text and "ring" in job.text


@pytest.mark.parametrize(("answer", "reason"), [("So.", "stop"), ("", "length")])
def test_k3_goes_on_after_an_empty_answer_since_a_call_may_follow(answer, reason, asked, demo):
    job = Job(
        demo,
        [Message(**ASK), Message("assistant", f"{answer}<|close|>response")],
        chat=Chat(False),
        sampling=Sampling(logit_bias=asked["logit_bias"]),
        allow_control=True,
        max_tokens=2,
    )
    list(generate(job))
    assert job.finish_reason == reason
