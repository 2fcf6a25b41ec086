import json
from contextlib import closing

import pytest
from helpers import DATA, DEMO, K3, copy_model

from k3tui import Chat, Model, Sampling
from k3tui.config import Settings, config_path, load_settings, remember
from k3tui.errors import UsageError
from k3tui.screens.controller import Controller
from k3tui.sessions.conversation import current_setup
from k3tui.sessions.store import SessionStore

TEXT = '# mine\npreset = "laptop"\ntemperature = 1\nstate_cap = 8\nsystem = "é"\n'


def write(data):
    config_path().parent.mkdir(parents=True)
    config_path().write_bytes(data)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_as_people_save_it(encoding):
    write(TEXT.replace("\n", "\r\n").encode(encoding))
    assert load_settings() == Settings(
        preset="laptop", state_cap=8, system="é", request={"temperature": 1}
    )


def test_remembering_keeps_the_rest_of_the_file():
    write(TEXT.encode())
    remember({"preset": "max", "temperature": None, "model": "a\\b"})
    assert config_path().read_text(encoding="utf-8").startswith("# mine\n")
    assert load_settings() == Settings("a\\b", "max", state_cap=8, system="é")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('presett = "max"', "Did you mean preset?"),
        ('preset = "labtop"', "Did you mean laptop?"),
        ('top_p = "0.9"', "top_p is '0.9', but should be above 0"),
        ("bell = 1", "bell is 1, but should be true or false"),
        ("system = 1979-05-27", "system is .* text in quotes"),
        ("threads = 0", "threads is 0, but should be .* 1 or more"),
        ('stop = [""]', "stop is .* strings of 1 to"),
        ("stop = 0", "stop is 0"),
        ("logit_bias = {fox = 1}", "logit_bias is .* token ids"),
        ("thinking_budget = -1", "thinking_budget is -1"),
        ('allow_control = "no"', "allow_control is 'no'"),
        ("top_p = 2", "at most 1"),
        ("max_tokens = true", "should be a whole number"),
        ('state_cap = "lots"', "state_cap.*not a size"),
        ("preset = laptop", "not valid TOML"),
        ("version = 3", "newer k3tui"),
    ],
)
def test_a_bad_config_is_explained(text, words):
    write(text.encode())
    with pytest.raises(UsageError, match=rf"config\.toml.*{words}"):
        load_settings()


def test_a_model_with_a_template_chats_unless_told_otherwise(demo):
    with Model(K3, tokenizer=DATA / "text/thinking") as tuned:
        session = SessionStore().create("")
        assert current_setup(session, Settings(), tuned).chat
        assert not current_setup(session, Settings(), demo).chat
        assert not current_setup(session, Settings(mode="continuation"), tuned).chat


def test_what_is_remembered_becomes_the_request():
    remember({"logit_bias": {"7": -2.5}, "stop": ["\n\n", "é"], "min_p": 0.1})
    remember({"thinking_budget": 0, "presence_penalty": 1, "allow_control": True})
    request = load_settings().build_request(chat=Chat())
    assert request.sampling == Sampling(
        1, 0.95, min_p=0.1, presence_penalty=1, logit_bias={7: -2.5}
    )
    assert (request.stop, request.thinking_budget, request.allow_control) == (
        ("\n\n", "é"),
        0,
        True,
    )
    assert Settings(request={"stop": "one"}).build_request().stop == ("one",)


@pytest.mark.parametrize(
    ("asked", "expected", "notice"),
    [
        (
            {"temperature": 0.6, "top_k": 20, "top_p": 0.5, "min_p": None},
            Sampling(0.6, 0.8, 20),
            "",
        ),
        ({"temperature": "warm", "top_k": 20}, Sampling(1, 0.8), "temperature is 'warm'"),
    ],
)
def test_a_model_s_own_sampling_yields_to_the_user_s(asked, expected, notice, tmp_path):
    folder = copy_model(DEMO, tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps(asked))
    with closing(Controller(Settings(request={"top_p": 0.8}))) as controller:
        controller.load(str(folder), lambda *_: None)
        assert controller.settings.build_request(controller.model).sampling == expected
        said = "".join(text for text in controller.notices if "generation_config" in text)
        assert notice in said and bool(notice) == bool(said)
