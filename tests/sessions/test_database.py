"""sessions.db: its versions, and what happens when it is damaged."""

import json
import shutil
import sqlite3
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from helpers import DATA, LINEAR
from stored import store_session, turn_of

from k3tui.config import Settings
from k3tui.errors import UsageError
from k3tui.screens.controller import Controller
from k3tui.sessions.database import VERSION
from k3tui.sessions.store import SessionStore


def sql(home, statement):
    with closing(sqlite3.connect(home / "data/sessions.db", isolation_level=None)) as connection:
        return connection.execute(statement).fetchall()


def test_version_1_is_migrated_whole_even_by_several_windows_at_once(home):
    def tables():
        return [sql(home, f"SELECT * FROM {name}") for name in ("sessions", "turns", "tokens")]

    shutil.copytree(DATA / "c222531/home", home)
    sessions, turns, tokens = tables()
    assert sql(home, "PRAGMA user_version") == [(1,)] and tokens
    with ThreadPoolExecutor() as windows:
        list(windows.map(lambda _: SessionStore().close(), range(4)))
    assert sql(home, "PRAGMA user_version") == [(VERSION,)]
    fingerprints = {session[0]: session[3] for session in sessions}
    turns = [(*turn, None, "[]", 0, None, "[]", fingerprints[turn[1]], 0) for turn in turns]
    assert tables() == [[(*session, "{}", "", None) for session in sessions], turns, tokens]


def test_a_turn_that_keeps_only_some_earlier_ids(cli):
    store_session("Tale", turn_of("abc", "de"), turn_of("fg", "h", kept=2), turn_of("i", "j"))
    with closing(Controller(Settings())) as controller:
        controller.open_session(1)
        assert [turn.kept for turn in controller.session.path] == [None, 2, None]
        assert controller.context == len("ab" + "fgh" + "ij")
    exported = json.loads(cli("sessions", "export", "Tale", "--format", "json").out)
    assert [turn["kept"] for turn in exported["turns"]] == [None, 2, None]


def test_a_newer_or_unreadable_database_is_left_alone(cli, home):
    store_session("Tale")
    sql(home, f"PRAGMA user_version = {VERSION + 1}")
    assert "Upgrade k3tui" in cli("sessions").err
    (home / "data/sessions.db").write_text("not a database " * 99)
    assert "is damaged" in cli("sessions").err
    assert (home / "data/sessions.db").read_text().startswith("not a database")


@pytest.mark.parametrize("released", [False, True])
def test_it_and_its_journals_are_private(released, home):
    if released:
        shutil.copytree(DATA / "c222531/home", home)
    with closing(SessionStore()) as store:
        store.create("demo")
        modes = [path.stat().st_mode & 0o777 for path in home.glob("data/sessions.db*")]
    assert modes == [0o600] * 3


@pytest.mark.parametrize(
    "damage",
    [
        "turns SET parent = id",
        "turns SET parent = 3 - id",
        "turns SET parent = 99",
        "turns SET setup = '{'",
        """turns SET setup = '{"chat": 3}'""",
        "turns SET prompt_ids = '[-1]'",
        "turns SET prompt = x'ff'",
        "turns SET seed = 'x'",
        "turns SET kept = -1",
        "tokens SET alternatives = 'x'",
        "tokens SET alternatives = '[[1]]'",
        "tokens SET logprob = 1e9",
        "tokens SET channel = 'x'",
        "tokens SET id = 'x'",
        "tokens SET place = place + 100",
        "sessions SET head = 99",
        "sessions SET title = x'ff'",
        "sessions SET model = 5",
        "sessions SET updated = 'x', head = 'x'",
        "sessions SET updated = 1e99, draft = x'ff'",
    ],
)
def test_a_damaged_session_is_named_and_can_be_deleted_and_the_others_work(damage, cli, home):
    store_session("Damaged", turn_of(), turn_of())
    sql(home, f"UPDATE {damage}")
    store_session("Sound")
    ended = cli("sessions", "export", "1")
    assert ended.status == 2 and "is damaged" in ended.err and "delete number:1" in ended.err
    for listing in (["list"], ["search", "upon"], ["search", "sound"]):
        assert "Sound" in cli("sessions", *listing).out
    assert cli("sessions", "export", "Sound").out == "Once upon a time\n"
    assert cli("sessions", "delete", "number:1").status == 0
    assert [summary.title for summary in SessionStore().summaries()] == ["Sound"]


def test_a_migration_credits_no_reply_that_the_last_model_cannot_have_generated(home):
    shutil.copytree(DATA / "c222531/home", home)
    sql(home, "UPDATE turns SET vocabulary = 'another' WHERE id = 1")
    sql(home, "UPDATE tokens SET logprob = NULL, alternatives = NULL WHERE turn = 2")
    turns = SessionStore().read(1).all_turns()
    assert [turn.model for turn in turns] == ["", "", "kimi-linear"]


def test_an_id_past_the_vocabulary_is_never_computed(home):
    store_session("Damaged")
    sql(home, "UPDATE tokens SET id = 256 WHERE place = 1")
    with closing(Controller(Settings())) as controller:
        controller.open_session(1)
        controller.load(str(LINEAR), lambda *_: None)
        controller.give_model(controller.session, controller.model.name)
        with pytest.raises(UsageError, match="damaged: turn 1 has an id"):
            controller.conversation.request_reply()


def test_a_long_session_is_opened_and_exported_in_little_memory(cli, home, tmp_path):
    count = 20_000
    store_session("Long", turn_of(reply="a"))
    places = f"WITH n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < {count - 1})"
    copies = "SELECT turn, i, 1000, text, channel, logprob, alternatives FROM tokens, n"
    sql(home, f"{places} INSERT INTO tokens {copies}")
    assert cli("sessions", "export", "Long").status == 0
    tracemalloc.start()
    assert cli("sessions", "export", "Long", "--out", "long.json").status == 0
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100 * count
    (turn,) = json.loads((tmp_path / "long.json").read_text())["turns"]
    assert len(turn["tokens"]) == len(turn["answer"]) == count


def test_stored_tokens_behave_as_the_list_that_was_stored():
    turn = turn_of()
    stored = SessionStore().read(store_session("Tale", turn)).path[0].tokens
    assert stored == turn.tokens != stored[1:]
    for place in (0, -1, slice(2, 5), slice(-3, None), slice(5, 2), slice(None, None, -2)):
        assert stored[place] == turn.tokens[place]
