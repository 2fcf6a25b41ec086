"""Every usual name of a reasoning effort is taken, as the nearest that the model has."""

import pytest
from helpers import DEMO, QWEN35
from parrot import write_parrot

from k3tui import Chat, Job, Model
from k3tui.config import Settings
from k3tui.errors import UsageError
from k3tui.request.layers import build_request
from k3tui.request.openai import layer_from_json
from k3tui.sessions.conversation import resolve_thinking
from k3tui.sessions.turns import Setup

K3 = {"minimal": "low", "low": "low", "medium": "high", "high": "high", "xhigh": "max"}


@pytest.mark.parametrize(("asked", "stated"), K3.items())
def test_k3_is_told_the_nearest_effort_that_it_has(demo, asked, stated):
    ids = Job(demo, "Hi", chat=Chat(effort=asked)).prompt_ids
    assert f"`thinking_effort={stated}`" in demo.tokenizer.decode(ids)


def test_k3_has_max_unless_it_is_told_otherwise(demo):
    assert Chat().effort == "max"
    default = Job(demo, "Hi", chat=Chat()).prompt_ids
    assert default == Job(demo, "Hi", chat=Chat(effort="max")).prompt_ids
    unsaid = Job(demo, "Hi", chat=Chat(effort=None)).prompt_ids
    assert "thinking_effort" not in demo.tokenizer.decode(unsaid)


def test_none_is_thinking_off_in_every_front_end(result):
    off = Chat(False, None)
    assert Chat(effort="none") == off
    assert Setup(True, "", Settings().changed({"thinking": "none"}).thinking).chat_options == off
    found = result(DEMO, "--prompt", "Hi", "--chat", "--gen", 1, "--thinking-effort", "none")
    assert found["chat"] == {"thinking": False, "effort": None}


def test_a_small_qwen35_thinks_only_when_asked(tmp_path):
    template = tmp_path / "template.jinja"
    template.write_text(
        "{{ messages[0].content }}<think>{% if not enable_thinking %}</think>{% endif %}"
    )
    llama = write_parrot("model", ["Hm"], template=template)
    with Model(llama) as model:
        assert resolve_thinking("default", model) == "max"
    with Model(QWEN35, tokenizer=llama) as model:

        def thinks(**fields):
            layer = layer_from_json({"prompt": "Hi", "chat": True, **fields})
            return build_request(layer, model=model).chat.thinking

        assert not thinks() and thinks(enable_thinking=True) and thinks(reasoning_effort="low")
        assert resolve_thinking("default", model) == "off"


def test_a_built_in_format_refuses_to_treat_earlier_reasoning_otherwise(demo):
    Job(demo, "Hi", chat=Chat(), preserve_thinking=True)
    with pytest.raises(UsageError, match="always keeps"):
        Job(demo, "Hi", chat=Chat(), preserve_thinking=False)
