"""The Responses and Messages APIs through their official clients, against chat completions."""

import base64
import json
import random

import anthropic
import jsonschema
import openai
import pytest
from helpers import wait_until
from parrot import write_parrot
from serving import Served
from vision_models import PLAIN

from k3tui.errors import UsageError
from k3tui.server.responses.store import ResponseStore

QUESTION = "Tell me a tale about a fox."
ASK = [{"role": "user", "content": QUESTION}]
SEEDED = {"model": "any", "extra_body": {"temperature": 0.6, "seed": 1}}
SCHEMA = {
    "type": "object",
    "properties": {"who": {"enum": ["fox", "king"]}},
    "required": ["who"],
    "additionalProperties": False,
}
FUNCTION = {"name": "ask", "description": "Asks.", "parameters": SCHEMA}
PATHS = {"/v1/responses": {"input": "Hi"}, "/v1/messages": {"messages": ASK}}

# It thinks, speaks, and calls a function in a namespace, a custom tool, and one with bad JSON.
PARROT_REPLY = [
    *("<think>", "Hm.", "</think>", "Wait.", "<tool_call>"),
    '\n{"name": "desk__note", "arguments": {"text": "Ferry"}}\n',
    '{"name": "patch", "arguments": {"input": "+ 9"}}\n',
    '{"name": "ask", "arguments": {"who": fox}}\n',
    *("</tool_call>", "<|im_end|>"),
]


@pytest.fixture(scope="module")
def served(vision_demo, tmp_path_factory):
    with Served(vision_demo, env={"K3TUI_HOME": str(tmp_path_factory.mktemp("home"))}) as server:
        yield server


@pytest.fixture(scope="module")
def parrot(tmp_path_factory):
    folder = tmp_path_factory.mktemp("parrot")
    model = write_parrot(folder / "model", PARROT_REPLY)
    env = {"K3TUI_HOME": str(folder / "home")}
    with Served(model, "--allow-control", "--api-key", "any", env=env) as server:
        server.http.headers["x-api-key"] = "any"
        yield server


def respond(served, **asked):
    """A Response, which must be what its stream adds up to, and fit the client's types."""
    asked = {"model": "any"} | asked
    whole = served.client.responses.create(**asked)
    with served.client.responses.stream(**asked) as stream:
        events = list(stream)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert (events[0].type, events[-1].type) == ("response.created", f"response.{whole.status}")
    done = [event.item for event in events if event.type == "response.output_item.done"]
    for index, (item, twin) in enumerate(zip(whole.output, done, strict=True)):
        assert item.to_dict() == twin.to_dict() | {"id": item.id} and item.id != twin.id
        deltas = [e.delta for e in events if e.type.endswith(".delta") and e.output_index == index]
        fields = item.to_dict()
        text = fields.get("arguments") or fields.get("input") or fields["content"][0]["text"]
        assert "".join(deltas) == text
    assert [item.id for item in events[-1].response.output] == [item.id for item in done]
    type(whole).model_validate(whole.to_dict())
    return whole


def message(served, **asked):
    """A Message, which must be what its stream adds up to, and fit the client's types."""
    asked = {"model": "any", "max_tokens": 300, "messages": ASK} | asked
    whole = served.anthropic.messages.create(**asked)
    with served.anthropic.messages.stream(**asked) as stream:
        streamed = stream.get_final_message()
    assert [block.to_dict() for block in whole.content] == [
        block.to_dict(exclude_none=True) for block in streamed.content
    ]
    for field in ("stop_reason", "stop_sequence"):
        assert getattr(whole, field) == getattr(streamed, field)
    assert prompt_tokens(whole) == prompt_tokens(streamed)
    assert whole.usage.output_tokens == streamed.usage.output_tokens
    type(whole).model_validate(whole.to_dict())
    return whole


def prompt_tokens(reply):
    return reply.usage.input_tokens + reply.usage.cache_read_input_tokens


def test_a_reply_its_reasoning_and_its_usage_are_the_same_in_all_three(served):
    chat = served.client.chat.completions.create(messages=ASK, max_tokens=300, **SEEDED)
    said, usage = chat.choices[0].message, chat.usage
    reasoning_tokens = usage.completion_tokens_details.reasoning_tokens
    assert 0 < reasoning_tokens < usage.completion_tokens

    response = respond(served, input=QUESTION, max_output_tokens=300, **SEEDED)
    assert (response.status, response.output_text) == ("completed", said.content)
    assert response.output[0].content[0].text == said.reasoning_content
    assert response.usage.total_tokens == usage.total_tokens
    assert response.usage.output_tokens_details.reasoning_tokens == reasoning_tokens
    assert response.usage.input_tokens_details.cached_tokens > 100

    reply = message(served, **SEEDED)
    thinking, text = reply.content
    assert (thinking.thinking, text.text) == (said.reasoning_content, said.content)
    assert (reply.stop_reason, prompt_tokens(reply)) == ("end_turn", usage.prompt_tokens)
    assert reply.usage.cache_read_input_tokens > 100

    stops = ["never said", said.content[10:16]]
    stopped = message(served, stop_sequences=stops, **SEEDED)
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", stops[1])
    assert "fox" not in served.log


def test_an_agents_conversation_gives_the_same_ids_in_all_three(served):
    """A call's id is a hash of its prompt's ids."""
    picture = base64.b64encode(PLAIN.read_bytes()).decode()
    url = f"data:image/png;base64,{picture}"
    who = {"who": "fox"}
    call = {"name": "ask", "arguments": json.dumps(who)}
    common = {"model": "any", "extra_body": {"thinking_budget": 2, "temperature": 0}}

    chat = served.client.chat.completions.create(
        messages=[
            {"role": "system", "content": "Be kind."},
            {"role": "user", "content": [{"type": "image_url", "image_url": url}, "Who?"]},
            {"role": "system", "content": "It is May."},
            {
                "role": "assistant",
                "reasoning_content": "Hm.",
                "content": "Wait.",
                "tool_calls": [{"id": id_, "function": call} for id_ in "ab"],
            },
            {"role": "tool", "tool_call_id": "a", "content": "Out."},
            {"role": "tool", "tool_call_id": "b", "content": "In."},
            {"role": "user", "content": "Again."},
        ],
        tools=[{"type": "function", "function": FUNCTION}],
        tool_choice={"type": "function", "function": {"name": "ask"}},
        parallel_tool_calls=False,
        reasoning_effort="low",
        **common,
    )
    (expected,) = chat.choices[0].message.tool_calls

    response = respond(
        served,
        instructions="Be kind.",
        input=[
            {
                "role": "user",
                "content": [
                    {"type": "input_image", "image_url": url, "detail": "auto"},
                    {"type": "input_text", "text": "Who?"},
                ],
            },
            {"type": "message", "id": "msg_1", "role": "developer", "content": "It is May."},
            {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "Hm."}]},
            {"role": "assistant", "content": [{"type": "output_text", "text": "Wait."}]},
            *({"type": "function_call", "id": "fc_1", "call_id": id_, **call} for id_ in "ab"),
            {"type": "function_call_output", "call_id": "a", "output": "Out."},
            {"type": "function_call_output", "call_id": "b", "output": "In."},
            {"role": "user", "content": "Again."},
        ],
        tools=[{"type": "web_search"}, {"type": "function", **FUNCTION}],
        tool_choice={"type": "function", "name": "ask"},
        parallel_tool_calls=False,
        reasoning={"effort": "low", "summary": "auto"},
        include=["reasoning.encrypted_content"],
        metadata={"session": "1"},
        **common,
    )
    found = response.output[-1]
    assert (found.call_id, found.arguments) == (expected.id, expected.function.arguments)
    assert response.metadata == {"session": "1"}

    source = {"type": "base64", "media_type": "image/png", "data": picture}
    asked = {
        "model": "any",
        "system": [
            {"type": "text", "text": "x-anthropic-billing-header: cc_version=2.1.f0c;"},
            {"type": "text", "text": "Be kind.", "cache_control": {"type": "ephemeral"}},
        ],
        "messages": [
            {
                "role": "user",
                "content": [{"type": "image", "source": source}, {"type": "text", "text": "Who?"}],
            },
            {
                "role": "system",
                "content": [{"type": "text", "text": "It is May."}],
                "output_config": {"effort": "low"},
            },
            {
                "role": "assistant",
                "content": [
                    {"type": "thinking", "thinking": "Hm.", "signature": "x"},
                    {"type": "text", "text": "Wait."},
                    *({"type": "tool_use", "id": i, "name": "ask", "input": who} for i in "ab"),
                ],
            },
            {
                "role": "user",
                "content": [
                    {"type": "tool_result", "tool_use_id": "a", "content": "Out."},
                    {"type": "tool_result", "tool_use_id": "b", "content": [{"text": "In."}]},
                    {"type": "text", "text": "Again."},
                ],
            },
        ],
        "tools": [
            {"type": "web_search_20250305", "name": "web_search"},
            {"name": "ask", "description": "Asks.", "input_schema": SCHEMA, "defer_loading": True},
        ],
        "tool_choice": {"type": "tool", "name": "ask", "disable_parallel_tool_use": True},
        "thinking": {"type": "adaptive", "display": "omitted"},
        "output_config": {"effort": "high"},
    }
    reply = message(served, metadata={"user_id": "1"}, **asked | common)
    found = reply.content[-1]
    assert (found.id, found.input) == (expected.id, json.loads(expected.function.arguments))
    assert reply.stop_reason == "tool_use"
    counted = served.anthropic.beta.messages.count_tokens(**asked)
    assert counted.input_tokens == chat.usage.prompt_tokens

    wait_until(lambda: "web_search_2025" in served.log)
    assert served.log.count("Leaving out the hosted tool 'web_search'") == 1


def test_a_schema_holds(served):
    schema = {"type": "json_schema", "schema": SCHEMA}
    text = {"format": schema | {"name": "answer", "strict": True}}
    response = respond(served, input=QUESTION, text=text, reasoning={"effort": "none"}, **SEEDED)
    reply = message(
        served, output_config={"format": schema}, thinking={"type": "disabled"}, **SEEDED
    )
    jsonschema.validate(json.loads(response.output_text), SCHEMA)
    assert [block.text for block in reply.content] == [response.output_text]


def test_allowed_tools_narrow_the_choice(served):
    ask, tell = ({"type": "function", **FUNCTION, "name": name} for name in ("ask", "tell"))
    tools = [ask, {"type": "namespace", "name": "desk", "description": "", "tools": [tell]}]
    for tool, name in zip(tools, ("ask", "tell"), strict=True):
        allowed = [{"type": tool["type"], "name": tool["name"]}]
        response = served.client.responses.create(
            input=QUESTION,
            tools=tools,
            tool_choice={"type": "allowed_tools", "mode": "required", "tools": allowed},
            parallel_tool_calls=False,
            reasoning={"effort": "none"},
            **SEEDED,
        )
        assert [item.name for item in response.output] == [name]


PARROT_TOOLS = [
    {"type": "namespace", "name": "desk", "description": "", "tools": []},
    {"type": "custom", "name": "patch"},
    {"type": "function", "name": "ask"},
]
PARROT_TOOLS[0]["tools"].append({"type": "function", "name": "note"})
PARROT_FUNCTIONS = [{"name": name, "input_schema": {}} for name in ("desk__note", "patch", "ask")]


def test_calls_come_back_in_the_shape_of_their_tools(parrot):
    response = respond(parrot, input="Hi", tools=PARROT_TOOLS)
    reasoning, said, note, patch, ask = response.output
    assert (reasoning.content[0].text, said.content[0].text) == ("Hm.", "Wait.")
    assert (note.namespace, note.name, note.arguments) == ("desk", "note", '{"text": "Ferry"}')
    assert (patch.type, patch.input) == ("custom_tool_call", "+ 9")
    assert ask.arguments == '{"who": fox}'

    reply = message(parrot, tools=PARROT_FUNCTIONS)
    assert [block.input for block in reply.content[2:]] == [
        {"text": "Ferry"},
        {"input": "+ 9"},
        {"INVALID_JSON": '{"who": fox}'},
    ]


def test_a_call_that_is_cut_short_is_never_sent(served):
    asked = {"input": QUESTION, "tools": [{"type": "function", **FUNCTION}], **SEEDED}
    asked |= {"tool_choice": "required", "parallel_tool_calls": False}
    asked |= {"reasoning": {"effort": "none"}}
    whole = served.client.responses.create(**asked)
    cut = respond(served, max_output_tokens=whole.usage.output_tokens * 2 // 3, **asked)
    assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert [(item.type, item.status) for item in cut.output] == [("message", "incomplete")]
    assert message(served, max_tokens=2, **SEEDED).stop_reason == "max_tokens"


def test_stored_items_stand_for_what_was_sent(parrot):
    def create(**asked):
        return parrot.client.responses.create(model="any", tools=PARROT_TOOLS, **asked)

    def prompt_hash(**asked):
        return create(**asked).output[-1].call_id

    first = create(input=ASK, instructions="These are not carried over.")
    results = [
        {"type": f"{call.type}_output", "call_id": call.call_id, "output": "Done."}
        for call in first.output[2:]
    ]
    references = [{"type": "item_reference", "id": item.id} for item in first.output]
    second = create(input=results, previous_response_id=first.id)
    expected = second.output[-1].call_id
    assert prompt_hash(input=[*ASK, *first.output, *results]) == expected
    assert prompt_hash(input=[*ASK, *references, *results]) == expected
    assert prompt_hash(input=ASK, previous_response_id=second.id) == prompt_hash(
        input=[*ASK, *first.output, *results, *second.output, *ASK]
    )

    private = create(input=ASK, store=False)
    for id_ in (private.id, private.output[0].id, first.output[-1].call_id, "resp_1"):
        for asked in ({"previous_response_id": id_, "input": ASK}, {"input": [{"id": id_}]}):
            with pytest.raises(openai.BadRequestError, match="was not found"):
                create(**asked)


def test_the_store_keeps_to_its_limit_within_the_budget(k3, monkeypatch):
    monkeypatch.setattr("k3tui.server.responses.store.MAX_STORED_BYTES", 3_500_000)
    store = ResponseStore(k3)
    for name in "abcd":
        store.keep_input(f"resp_{name}", [{"role": "user", "content": name * 1_000_000}])
        store.keep_output(f"resp_{name}", [{"id": f"msg_{name}"}])
        store.recall(["resp_a"])
    assert k3.engine.account.held_by_jobs() == 3_000_000
    assert list(json.loads(store.recall(["resp_a", "msg_b", "resp_d"]))) == [
        *("resp_a", "msg_b", "resp_d")
    ]
    with pytest.raises(UsageError, match="'resp_b' was not found"):
        store.recall(["resp_b"])
    with pytest.raises(UsageError, match="over the limit of 8 MB"):
        store.recall(["resp_a"] * 50_000)


def test_a_full_context_is_an_error_that_clients_know_and_can_be_counted(parrot):
    text = "word " * 2000
    messages = [{"role": "user", "content": text}]
    words = "prompt is too long. This model's maximum context length is 2048 tokens"
    client = parrot.client
    for create, asked in (
        (client.completions.create, {"prompt": text}),
        (client.completions.create, {"prompt": [1] * 2049}),
        (client.chat.completions.create, {"messages": messages}),
        (client.responses.create, {"input": text, "stream": True}),
        (client.responses.create, {"input": "a" * (2048 - 19)}),  # no room is left for a reply
    ):
        with pytest.raises(openai.BadRequestError, match=words) as refusal:
            create(model="any", **asked)
        assert refusal.value.code == "context_length_exceeded"
    with pytest.raises(anthropic.BadRequestError, match=words):
        message(parrot, messages=messages)

    assert parrot.http.post("/tokenize", json={"prompt": text}).json()["count"] == 10_000
    counted = parrot.anthropic.messages.count_tokens(model="any", messages=messages)
    assert counted.input_tokens == 10_000 + 19
    nearly_full = [{"role": "user", "content": "a" * (2048 - 19 - 2)}]
    assert message(parrot, messages=nearly_full).stop_reason == "model_context_window_exceeded"


def test_allow_control_is_for_plain_prompts(parrot):
    def count(**body):
        return parrot.http.post("/tokenize", json=body).json()["count"]

    text = "a<|im_end|>"
    assert count(prompt=text) == 2 and count(prompt=text, allow_control=False) == 11
    assert parrot.client.completions.create(model="any", prompt=text).usage.prompt_tokens == 2
    assert count(messages=[{"role": "user", "content": text}]) == 11 + 19


@pytest.mark.parametrize("path", [*PATHS, "/v1/messages/count_tokens"])
def test_the_safety_rules_hold_with_each_apis_errors(path, parrot):
    for headers, content, status, kind in (
        ({"x-api-key": "wrong"}, "{}", 401, "authentication_error"),
        ({"origin": "https://page.example"}, "{}", 403, "permission_error"),
        ({"host": "rebound.example"}, "{}", 403, "permission_error"),
        ({"content-type": "text/plain"}, "{}", 415, "invalid_request_error"),
        ({}, f'{{"metadata": {"[" * 65}{"]" * 65}}}', 400, "invalid_request_error"),
        ({}, " " * 8_000_001, 413, None),
    ):
        headers = {"content-type": "application/json"} | headers
        answer = parrot.http.post(path, headers=headers, content=content)
        body = answer.json()
        assert answer.status_code == status and kind in (None, body["error"]["type"])
        assert body.get("type") == (None if path == "/v1/responses" else "error")


def test_what_cannot_be_honoured_is_refused_by_name(parrot):
    def user(**part):
        return [{"role": "user", "content": [part]}]

    address = f"{parrot.url}/health"
    responses, messages = PATHS
    for path, fields, words in (
        (responses, {"background": True}, "background is not supported"),
        (responses, {"conversation": "conv_1"}, "conversation is not supported"),
        (responses, {"include": ["message.output_text.logprobs"]}, "/v1/chat/completions"),
        (responses, {"text": {"verbosity": "low"}}, "verbosity is not supported"),
        (responses, {"temprature": 0}, "Did you mean temperature"),
        (responses, {"input": [{"type": "web_search_call"}]}, "'web_search_call', is not"),
        (responses, {"input": user(type="input_image", image_url=address)}, "not fetched"),
        (responses, {"input": user(type="input_file", file_id="f")}, "Only text and images"),
        (responses, {"tools": [{"type": "namespace", "name": "a" * 257}]}, "a_short_name"),
        (responses, {"input": None}, "Give input"),
        (messages, {"n": 2}, "n is not supported"),
        (messages, {"messages": user(type="image", source={"url": address})}, "not fetched"),
        (messages, {"messages": user(type="document")}, "'document' is not supported"),
        (messages, {"tool_choice": {"type": "any"}}, "there are no tools"),
        (messages, {"messages": []}, "Give messages"),
    ):
        answer = parrot.http.post(path, json=PATHS[path] | fields)
        assert answer.status_code == 400 and words in answer.json()["error"]["message"], fields
    lost = parrot.http.post("/v1/v1/messages", json={})
    assert lost.status_code == 404 and "Check the client's base URL" in lost.text


@pytest.mark.slow
def test_no_value_anywhere_is_an_internal_error(parrot, rounds):
    text = {"type": "text", "text": "a"}
    call = {"type": "function_call", "call_id": "a", "name": "ask", "arguments": "{}"}
    bodies = {
        "/v1/responses": {
            "input": [
                {"type": "message", "role": "user", "content": [text]},
                {"type": "reasoning", "content": [text]},
                {"role": "assistant", "content": [text]},
                call | {"namespace": "desk"},
                {"type": "custom_tool_call", "call_id": "b", "name": "patch", "input": "a"},
                {"type": "function_call_output", "call_id": "a", "output": [text]},
            ],
            "tools": [*PARROT_TOOLS, {"type": "web_search"}],
            "tool_choice": {
                "type": "allowed_tools",
                "tools": [{"type": "custom", "name": "patch"}],
            },
            "text": {"format": {"type": "text"}},
            "metadata": {"a": "b"},
            **dict.fromkeys(["instructions", "previous_response_id", "store", "include"]),
        },
        "/v1/messages": {
            "system": [text],
            "messages": [
                {"role": "user", "content": [text]},
                {
                    "role": "assistant",
                    "content": [{"type": "tool_use", "id": "a", "name": "ask", "input": {}}],
                },
                {
                    "role": "user",
                    "content": [{"type": "tool_result", "tool_use_id": "a", "content": [text]}],
                },
            ],
            "tools": PARROT_FUNCTIONS[:1],
            "tool_choice": {"type": "auto"},
            "thinking": {"type": "enabled", "budget_tokens": 1},
            "output_config": {"effort": "low", "format": None},
        },
    }
    values = [None, True, -1, 1e400, "", "x", "\ud800", [], [[]], [1], [{}], {}, {"id": "\ud800"}]

    def places(value):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            if isinstance(value[key], dict | list):
                yield from places(value[key])

    def post(path, body):
        headers = {"content-type": "application/json"}
        return parrot.http.post(path, headers=headers, content=json.dumps(body | {"max_tokens": 0}))

    assert [post(path, body).status_code for path, body in bodies.items()] == [200, 200]
    dice = random.Random(0)
    for _ in range(rounds(100)):
        path = dice.choice(list(bodies))
        body = json.loads(json.dumps(bodies[path]))
        container, key = dice.choice(list(places(body)))
        container[key] = dice.choice(values)
        answer = post(path, body)
        assert answer.status_code in (200, 400), (body, answer.text)
