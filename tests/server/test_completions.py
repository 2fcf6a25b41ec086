"""The server through the official client, against what `k3tui run` gives."""

import json
import random
import time
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import openai
import pytest
from helpers import DEMO, wait_until
from serving import Served

from k3tui import Chat, Job, Message, Sampling, generate

ASK = [{"role": "user", "content": "Tell me a tale about a fox."}]


@pytest.fixture(scope="module")
def served_home(tmp_path_factory):
    return tmp_path_factory.mktemp("home")


@pytest.fixture(scope="module")
def served(served_home):
    with Served(DEMO, env={"K3TUI_HOME": str(served_home)}) as server:
        yield server


def chat(served, messages=ASK, **options):
    return served.client.chat.completions.create(model="any", messages=messages, **options)


def complete(served, prompt, **options):
    return served.client.completions.create(model="any", prompt=prompt, **options)


def test_a_chat_is_what_run_gives_streamed_or_not(served, result):
    flags = ("--temperature", 0.6, "--seed", 1, "--gen", 300, "--logprobs", 2)
    out = result(DEMO, "--chat", "--prompt", ASK[0]["content"], *flags)
    asked = {"temperature": 0.6, "seed": 1, "max_tokens": 300, "logprobs": True, "top_logprobs": 2}
    whole = chat(served, **asked)
    with served.client.chat.completions.stream(
        model="any", messages=ASK, stream_options={"include_usage": True}, **asked
    ) as stream:
        streamed = stream.get_final_completion()
    for answer in (whole, streamed):
        (choice,) = answer.choices
        assert (choice.message.content, choice.finish_reason) == (out["generated_text"], "stop")
        assert choice.message.reasoning_content == out["reasoning_text"]
        found = [(t.logprob, [o.logprob for o in t.top_logprobs]) for t in choice.logprobs.content]
        assert found == [
            (t["logprob"], [o["logprob"] for o in t["top"]]) for t in out["generated_logprobs"]
        ]
        assert answer.usage.total_tokens == len(out["full_ids"])
    assert streamed.usage.prompt_tokens_details.cached_tokens > 100
    assert "fox" not in served.log and " reused, " in served.log


def test_sixteen_at_once_each_get_what_they_would_alone(served, demo):
    dice = random.Random(0)
    delays = [dice.uniform(0, 0.3) for _ in range(16)]

    def ask(n):
        time.sleep(delays[n])
        options = {"max_tokens": 10 + n, "temperature": n % 2, "seed": n, "logprobs": 1}
        if n % 3:
            choice = complete(served, f"The king had {n}", **options).choices[0]
            return choice.text, choice.logprobs.token_logprobs
        chunks = [
            c.choices[0] for c in complete(served, f"The king had {n}", stream=True, **options)
        ]
        return "".join(c.text for c in chunks), [
            p for c in chunks for p in c.logprobs.token_logprobs
        ]

    with ThreadPoolExecutor(16) as pool:
        answers = list(pool.map(ask, range(16)))
    for n, answer in enumerate(answers):
        options = {"max_tokens": 10 + n, "sampling": Sampling(n % 2, seed=n), "logprobs": 1}
        list(generate(job := Job(demo, f"The king had {n}", **options)))
        assert answer == (job.text, [score.logprob for score in job.generated_scores])


def test_scoring_as_lm_eval_asks_for_it(served, result):
    texts = ["The king had three sons.", "Once"]
    prompts = [served.http.post("/tokenize", json={"prompt": t}).json()["tokens"] for t in texts]
    answer = complete(served, prompts, echo=True, logprobs=1, max_tokens=1, temperature=0)
    for text, choice in zip(texts, answer.choices, strict=True):
        out = result(DEMO, "--prompt", text, "--gen", 1, "--logprobs", 1)
        scores = out["prompt_logprobs"] + out["generated_logprobs"]
        assert choice.text == text + out["generated_text"] == "".join(choice.logprobs.tokens)
        assert choice.logprobs.token_logprobs == [score and score["logprob"] for score in scores]
        assert [*choice.logprobs.top_logprobs[-1].values()] == [scores[-1]["logprob"]]


def test_samples_stops_and_fields_that_change_nothing(served):
    def texts(**options):
        return [choice.text for choice in complete(served, "The miller had", **options).choices]

    extra = {"extra_body": {"cache_prompt": True, "user": "me"}}
    assert texts(temperature=0, stop=", and", **extra) == [" a great deal of money"]
    assert texts(temperature=1, seed=4, n=2) == texts(temperature=1, seed=4) + texts(
        temperature=1, seed=5
    )
    assert len({*texts(), *texts(), *texts()}) > 1
    usage = complete(served, "A new prompt", n=3, max_tokens=2).usage
    assert (usage.completion_tokens, usage.prompt_tokens_details.cached_tokens) == (6, 0)


def test_fields_of_clients_are_ignored_and_logged_once(served):
    names = """chat_id client_metadata context_management id_slot include keep_alive prediction
        prompt_cache_retention prompt_id session_id tool_ids usage""".split()  # noqa: SIM905
    for extra in (names, [*names, "last"]):
        complete(served, "Once", max_tokens=0, extra_body=dict.fromkeys(extra, "x"))
    wait_until(lambda: "field 'last'" in served.log)
    assert {served.log.count(f"unknown field '{name}'") for name in names} == {1}
    assert "'max_tokens'" not in served.log and "'model'" not in served.log


def test_a_follow_up_pays_for_what_is_new(served):
    def ask(*messages, **options):
        answer = chat(served, list(messages), temperature=0.6, seed=1, max_tokens=300, **options)
        return answer.choices[0].message.model_dump(exclude_none=True), answer.usage

    system, more = {"role": "system", "content": "Be kind."}, {"role": "user", "content": "More."}
    long = {"role": "user", "content": "Tell me a tale about a fox. " * 4}  # worth a file
    reply, first = ask(system, long)
    ask({"role": "user", "content": "Give this chat a title."}, reasoning_effort="none")
    for messages, reused in (
        ((reply, more), first.total_tokens - 1),
        ((reply, more | {"content": "Go on."}), first.total_tokens - 1),
        ((reply | {"reasoning_content": None}, more), first.prompt_tokens - 12),
    ):
        usage = chat(served, [system, long, *messages], max_tokens=1).usage
        assert usage.prompt_tokens_details.cached_tokens >= reused


@pytest.mark.parametrize("flags", [(), ("--session", "pin")], ids=["run", "session"])
def test_a_client_learns_nothing_of_the_owners_text(flags, served, served_home, cli, monkeypatch):
    monkeypatch.setenv("K3TUI_HOME", str(served_home))
    secret = f"{len(flags)} is my PIN. " + "Please keep this safe, and tell nobody. " * 8
    before = set(served_home.glob("data/states/*/*.state"))
    assert cli("run", DEMO, "--prompt", secret, "--gen", 1, *flags).status == 0
    assert set(served_home.glob("data/states/*/*.state")) > before
    assert complete(served, secret, max_tokens=0).usage.prompt_tokens_details.cached_tokens == 0


SCHEMA = {
    "type": "object",
    "properties": {"who": {"enum": ["fox", "king"]}, "sure": {"type": "boolean"}},
    "required": ["who", "sure"],
    "additionalProperties": False,
}


def test_a_tool_is_called_and_its_result_is_read(served):
    tools = [
        {"type": "function", "function": {"name": "ask", "parameters": SCHEMA, "strict": True}}
    ]
    asked = {"tools": tools, "temperature": 0, "reasoning_effort": "none"}
    forced = asked | {"tool_choice": "required", "parallel_tool_calls": False, "max_tokens": 200}
    whole = chat(served, **forced).choices[0]
    with served.client.chat.completions.stream(model="any", messages=ASK, **forced) as stream:
        streamed = stream.get_final_completion().choices[0]
    (call,), (twin,) = whole.message.tool_calls, streamed.message.tool_calls
    jsonschema.validate(json.loads(call.function.arguments), SCHEMA)
    assert (call.id, call.function.name, call.function.arguments) == (
        twin.id,
        "ask",
        twin.function.arguments,
    )
    assert whole.finish_reason == streamed.finish_reason == "tool_calls"
    assert whole.message.content is None
    result = {"role": "tool", "tool_call_id": call.id, "content": "He is at home."}
    usage = chat(served, [*ASK, whole.message, result], max_tokens=1, **asked).usage
    assert usage.prompt_tokens_details.cached_tokens > usage.prompt_tokens / 2


def test_a_response_format_holds_after_the_reasoning(served):
    wanted = {"type": "json_schema", "json_schema": {"name": "answer", "schema": SCHEMA}}
    choice = chat(served, response_format=wanted, extra_body={"thinking_budget": 4}).choices[0]
    jsonschema.validate(json.loads(choice.message.content), SCHEMA)
    assert choice.message.reasoning_content and choice.finish_reason == "stop"


@pytest.mark.slow
def test_a_schema_that_proves_too_complex_is_named_as_the_reason(served):
    wide = {"type": "object", "properties": {f"{n:x}": {} for n in range(3000)}}
    schema = {"type": "object", "properties": {"a": wide}, "required": ["a"]}
    wanted = {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}
    (choice,) = complete(served, "Once", extra_body=wanted).choices
    assert choice.finish_reason == "length" and "too intricate" in choice.error["message"]


def test_tokens_and_models(served, demo):
    def post(path, **body):
        return served.http.post(path, json=body).json()

    end = served.http.get("/tokenizer_info").json()["eos_token"]
    (id_,) = post("/tokenize", prompt=end, add_special_tokens=False)["tokens"]
    assert id_ in demo.stop_ids and id_ not in post("/tokenize", prompt=f"a {end}")["tokens"]
    ids = post("/tokenize", messages=ASK, reasoning_effort="low")["tokens"]
    assert ids == Job(demo, [Message(**ASK[0])], chat=Chat(effort="low")).prompt_ids
    assert post("/detokenize", tokens=ids)["prompt"] == demo.tokenizer.decode(ids)
    assert [model.id for model in served.client.models.list()] == ["demo"]
    assert served.client.models.retrieve("demo").owned_by == "k3tui"


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"temperature": -1}, "temperature is -1"),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"const": "a" * 10**5}}},
            "100,000",
        ),
        ({"n": 129}, "limit of 128"),
        ({"messages": []}, "Give messages"),
        ({"extra_body": {"mirostat": 2}}, "mirostat is not supported"),
        ({"extra_body": {"temprature": 0}}, "Did you mean temperature"),
        ({"extra_body": {"topP": 0.1}}, "Did you mean top_p"),
        ({"extra_body": {"max_token": 1}}, "Did you mean max_tokens"),
        ({"extra_body": {"prompt": "Once"}}, "Send just one"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "data URL"),
    ],
)
@pytest.mark.parametrize("stream", [False, True])
def test_a_bad_request_is_refused_before_its_status_is_sent(fields, words, stream, served):
    with pytest.raises(openai.BadRequestError, match=words) as refusal:
        chat(served, stream=stream, **fields)
    assert refusal.value.type == "invalid_request_error"


JSON = {"content-type": "application/json"}


@pytest.mark.parametrize(
    ("headers", "body", "status"),
    [
        ({"content-type": "text/plain"}, "{}", 415),
        (JSON | {"host": "rebound.example"}, "{}", 403),
        (JSON | {"origin": "https://page.example"}, "{}", 403),
        (JSON | {"origin": "null"}, "{}", 403),
        (JSON | {"sec-fetch-mode": "cors"}, '{"prompt": "[[[[{{{{", "max_tokens": 0}', 200),
        (JSON, "{", 400),
        (JSON, "[]", 400),
        (JSON, b"\xff{}", 400),
        (JSON, f'{{"prompt": "a", "metadata": {"[" * 65}{"]" * 65}}}', 400),
        (JSON, f'{{"prompt": "a", "metadata": [{"[]," * 50_000}1]}}', 400),
        (JSON, " " * 8_000_001, 413),
    ],
    ids=range(11),
)
def test_what_may_come_in(headers, body, status, served):
    answer = served.http.post("/v1/completions", headers=headers, content=body)
    assert answer.status_code == status and "access-control-allow-origin" not in answer.headers
    assert status == 200 or set(answer.json()["error"]) == {"message", "type", "param", "code"}


def test_no_value_in_any_field_is_an_internal_error(served, rounds):
    dice = random.Random(0)
    values = [None, True, -1, 2, 0.5, 1e400, 10**30, "", "x", "\ud800", [], [[]], [1], ["a"], {}]
    values += [{"a": 1}, [{"role": 1}], [{"role": "user", "content": None}], {"type": "x"}]
    names = """prompt messages n stop seed echo logprobs top_logprobs logit_bias top_k stream tools
        stream_options thinking reasoning_effort system tool_choice response_format stop_token_ids
        chat_template_kwargs tokens add_special_tokens min_p ids chat""".split()  # noqa: SIM905
    for _ in range(rounds(150)):
        path = dice.choice(["/v1/completions", "/v1/chat/completions", "/tokenize", "/detokenize"])
        body = {"messages": ASK} if "chat" in path else {"prompt": "a"}
        body |= {dice.choice(names): dice.choice(values) for _ in range(2)} | {"max_tokens": 1}
        answer = served.http.post(path, headers=JSON, content=json.dumps(body))
        assert answer.status_code in (200, 400), (path, body, answer.text)


def text_and_offsets(served, prompt, **options):
    """Those of a whole answer, which must be what its stream adds up to."""
    options |= {"logprobs": 0, "temperature": 0}
    (whole,) = complete(served, prompt, **options).choices
    chunks = [chunk.choices[0] for chunk in complete(served, prompt, stream=True, **options)]
    assert "".join(chunk.text for chunk in chunks) == whole.text
    assert [at for chunk in chunks for at in chunk.logprobs.text_offset] == (
        whole.logprobs.text_offset
    )
    return whole.text, whole.logprobs.text_offset


@pytest.mark.parametrize(
    ("data", "text", "offsets"),
    [
        ("é世x".encode(), "é世x", [0, 0, 1, 1, 1, 2]),
        (b"\xe4\xb8x\x96y", "\ufffdx\ufffdy", [0, 0, 1, 2, 3]),
    ],
)
def test_text_offsets_count_characters(data, text, offsets, served, demo):
    ids = {demo.tokenizer.token_bytes(id_): id_ for id_ in range(demo.config.vocabulary)}
    prompt = [ids[bytes([byte])] for byte in data]
    assert text_and_offsets(served, prompt, echo=True, max_tokens=0) == (text, offsets)


def test_a_tokens_top_logprobs_hold_the_token_itself(served):
    for alternatives in (0, 1):
        asked = {"echo": True, "max_tokens": 2, "logprobs": alternatives}
        found = complete(served, "Hello zebra", **asked).choices[0].logprobs
        rows = list(zip(found.tokens, found.token_logprobs, found.top_logprobs, strict=True))[1:]
        assert all(top[token] == logprob for token, logprob, top in rows)
        assert max(len(top) for *_, top in rows) == 1 + alternatives
    assert chat(served, max_tokens=1, logprobs=False, top_logprobs=0).choices[0].logprobs is None


def test_text_offsets_go_on_through_a_reply_and_end_with_its_text(served):
    text, offsets = text_and_offsets(served, "世 The miller had", echo=True, max_tokens=6)
    assert offsets[:4] == [0, 0, 0, 1] and text[offsets[-6]] == " " and offsets[-6] == 16
    text, offsets = text_and_offsets(served, "The miller had", stop=" deal of money")
    assert (text, offsets) == (" a great", [0, 2, 8, 8, 8])
