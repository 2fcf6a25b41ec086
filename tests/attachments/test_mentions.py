"""What an `@path` names, however it is typed, and how it is completed."""

# ruff: noqa: RUF001

from pathlib import Path

import pytest

from k3tui.attachments import completion
from k3tui.attachments.completion import PathFinder
from k3tui.chat.attachments import split_attachments
from k3tui.sessions.mentions import (
    as_mention,
    attached,
    first_missing,
    mentioned,
    unfinished_mention,
)

FILES = ["notes.txt", "ferry times.txt", "it's (1).txt", "笔记.txt", "笔记", "my docs/a b.md", "-"]
FILES += ["src/widgets/prompt_box.py", "src/pub.c", "src/.hidden", "node_modules/pb.js"]


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    for name in FILES:
        (tmp_path / "work" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "work" / name).write_text("one\ntwo\n")
    monkeypatch.chdir(tmp_path / "work")


def labels(text, earlier=""):
    return [attachment.label for attachment in split_attachments(attached(text, earlier))]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("See (@notes.txt), and @notes.txt's end", ["notes.txt"]),
        (r"Read @ferry\ times.txt now", ["ferry times.txt"]),
        ("Read @'ferry times.txt'.", ["ferry times.txt"]),
        (r"@my\ docs/a\ b.md", ["my docs/a b.md"]),
        (r"@it\'s\ \(1\).txt", ["it's (1).txt"]),
        (r"@'it'\''s (1).txt'", ["it's (1).txt"]),
        (
            '@"ferry times.txt":2 and @notes.txt:1-2.',
            ["ferry times.txt (line 2)", "notes.txt (lines 1-2)"],
        ),
        ("请总结@notes.txt", ["notes.txt"]),
        ("@notes.txt，谢谢", ["notes.txt"]),
        ("@notes.txt的内容", ["notes.txt"]),
        ("比较@笔记.txt和@笔记的内容", ["笔记.txt", "笔记"]),
        ("@src/里的文件", ["src/ (2 files)"]),
        ('What is in @"my docs/ and @src/**/*.py?', ["my docs/ (1 file)", "src/**/*.py (1 file)"]),
        ('@"my docs/ @"ferry times.txt"', ["my docs/ (1 file)", "ferry times.txt"]),
        ("@./", ["./ (9 files)"]),
        ("@-", ["-"]),
        ("ann@notes.txt, @bob? @/ @~ @. @... @note?.txt", []),
    ],
)
def test_a_mention_is_found_however_it_is_typed(text, expected):
    assert labels(text) == expected
    assert len(mentioned(text)) == len(expected)


@pytest.mark.parametrize(
    ("text", "missing"),
    [
        ("@notes.txt.bak", "notes.txt.bak"),
        ("请看@src/不存在.txt的内容", "src/不存在.txt"),
        (r"@no\ such.txt,", "no such.txt"),
        ("@**/*.rs", "**/*.rs"),
        ("@bob", ""),
    ],
)
def test_a_path_that_names_nothing_attaches_nothing_and_is_pointed_out(text, missing):
    assert (attached(text), first_missing(text)) == ("", missing)


def test_an_edited_prompt_keeps_the_files_that_it_names_and_that_are_gone():
    earlier = attached("@notes.txt:2 @笔记.txt @src")
    Path("notes.txt").unlink()
    Path("笔记.txt").unlink()
    assert labels("@notes.txt:2 @src/pub.c", earlier) == ["notes.txt (line 2)", "src/pub.c"]


@pytest.mark.parametrize(
    ("typed", "paths"),
    [
        ("src/", ["src/pub.c", "src/widgets/"]),
        ("src/.h", ["src/.hidden"]),
        ("no", ["notes.txt", "node_modules/"]),
        ("pb", ["src/pub.c", "src/widgets/prompt_box.py"]),
        ("wid/PBOX", ["src/widgets/prompt_box.py"]),
        ("node_modules/p", ["node_modules/pb.js"]),
        ("xyz", []),
    ],
)
def test_a_few_letters_find_a_path_at_any_depth(typed, paths):
    assert PathFinder().find(typed, 9) == paths


def test_a_tree_that_is_too_large_still_offers_its_top(monkeypatch):
    monkeypatch.setattr(completion, "MAX_INDEXED", 1)
    finder = PathFinder()
    assert finder.find("notes", 1) == ["notes.txt"] and finder.is_partial


def test_what_is_completed_is_what_is_attached():
    for name in FILES:
        assert mentioned(f"See {as_mention(name)}now") == [name]
    assert unfinished_mention(f"See {as_mention('my docs/')}a") == (4, "my docs/a")
    assert unfinished_mention(f"See {as_mention('my docs/a b.md')}") is None
    assert unfinished_mention("看@笔") == (1, "笔")
