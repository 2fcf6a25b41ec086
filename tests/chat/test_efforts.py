"""Every usual name of a reasoning effort is taken, as the nearest that the model has."""

import pytest
from helpers import DEMO

from k3tui import Chat, Job
from k3tui.config import Settings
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
