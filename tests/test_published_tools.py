"""Granite's published weights call a tool by their own choice, and SmolLM2's when they must."""

import json
from pathlib import Path

import pytest
from serving import Served

pytestmark = pytest.mark.slow

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "get_weather", "description": "Get the weather in a city", "parameters": CITY}
TOOLS = [{"type": "function", "function": WEATHER}]
ASKED = [
    {"role": "system", "content": "You are a helpful assistant."},  # or the prompt has the date
    {"role": "user", "content": "What is the weather in Boston?"},
]


def result_of(call_id):
    return {"role": "tool", "tool_call_id": call_id, "content": '{"celsius": 17, "sky": "foggy"}'}


def test_through_run_with_a_saved_state(granite, result):
    def run(messages, *flags):
        Path("request.json").write_text(json.dumps({"messages": messages, "tools": TOOLS}))
        return result(granite, "--messages", "request.json", "--gen", 60, *flags)

    called = run(ASKED, "--save-state", "chat.state")
    [call] = called["tool_calls"]
    assert (called["finish_reason"], called["generated_text"]) == ("tool_calls", "")
    assert call["function"]["name"] == "get_weather"
    assert json.loads(call["function"]["arguments"]) == {"city": "Boston"}

    answered = run([result_of(call["id"])], "--load-state", "chat.state")
    assert "17" in answered["generated_text"] and "foggy" in answered["generated_text"]
    assert answered["cached_tokens"] == len(called["full_ids"]) - 1  # all but the end token


def test_through_the_server_with_openais_client(granite):
    with Served(granite) as served:
        chat = served.client.chat.completions
        options = {"model": "granite", "tools": TOOLS, "temperature": 0, "max_tokens": 60}
        whole = chat.create(messages=ASKED, **options)
        [call] = whole.choices[0].message.tool_calls
        assert whole.choices[0].finish_reason == "tool_calls"
        assert json.loads(call.function.arguments) == {"city": "Boston"}

        stream = chat.create(messages=ASKED, stream=True, **options)
        deltas = [each for chunk in stream for each in chunk.choices[0].delta.tool_calls or []]
        assert (deltas[0].id, deltas[0].function.name) == (call.id, "get_weather")
        assert "".join(delta.function.arguments for delta in deltas) == call.function.arguments

        messages = [*ASKED, whole.choices[0].message, result_of(call.id)]
        answered = chat.create(messages=messages, **options)
        answer = answered.choices[0].message.content
        assert "17" in answer and "foggy" in answer
        cached = answered.usage.prompt_tokens_details.cached_tokens
        assert cached > whole.usage.prompt_tokens / 2


def test_a_model_whose_template_has_no_tools_makes_the_calls_that_it_must(smollm2):
    with Served(smollm2) as served:

        def reply(messages, tool_choice):
            options = {"model": "smollm2", "temperature": 0, "max_tokens": 40, "tools": TOOLS}
            options |= {"parallel_tool_calls": False, "reasoning_effort": "low"}
            chat = served.client.chat.completions
            return chat.create(messages=messages, tool_choice=tool_choice, **options).choices[0]

        for tool_choice in ("required", {"type": "function", "function": {"name": "get_weather"}}):
            called = reply(ASKED, tool_choice)
            [call] = called.message.tool_calls
            assert (called.finish_reason, call.function.name) == ("tool_calls", "get_weather")
            assert json.loads(call.function.arguments) == {"city": "Boston"}
        answered = reply([*ASKED, called.message, result_of(call.id)], "none")
        assert answered.message.content and not answered.message.tool_calls
