"""Text files, ranges, folders, globs and PDFs in a prompt."""

import gzip
import re
from pathlib import Path

import pytest
from helpers import DEMO
from pdfs import PICTURE, pdf_of

from k3tui.attachments import folders, pdf, reading
from k3tui.attachments.sources import MAX_ATTACHMENT_BYTES, AttachmentSource
from k3tui.chat.attachments import Attachment, attach, omissions, split_attachments
from k3tui.errors import UsageError


def read(name):
    return reading.read_attachment(AttachmentSource.parse(name))


def write(files):
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(content.encode() if isinstance(content, str) else content)


def names_in(folder):
    return [attachment.label for attachment in split_attachments(folder.text)]


# ---- Text files ----


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("text", ["café\nau lait\n", "café\r\nau lait\r\n", "café\rau lait"])
def test_a_file_is_the_same_however_it_was_saved(text, encoding):
    write({"menu.txt": text.encode(encoding)})
    prompt = attach("How much?", [read("menu.txt").block])
    assert prompt == "menu.txt:\n```\ncafé\nau lait\n```\n\nHow much?"
    assert read("menu.txt:2").text == "au lait"


def test_no_text_closes_its_own_fence():
    write({"a.md": "````\nx\n````\n"})
    assert read("a.md").block == "a.md:\n`````\n````\nx\n````\n`````"


def test_a_prompt_splits_into_the_attachments_that_made_it():
    texts = ["", "\n", "```", "b:\n```\nc\n```\n\nd", "Left out: nothing"]
    attachments = [Attachment(f"a: {n}", text) for n, text in enumerate(texts)]
    assert split_attachments(attach("Why?", [a.block for a in attachments])) == attachments
    assert not attachments[-1].left_out


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.gz", gzip.compress(b"text", mtime=0), "a.gz is not UTF-8 text.*An attachment is a"),
        ("a.db", b"SQLite format 3\0", "a.db holds NUL bytes"),
        ("a.txt", "café au lait".encode("cp1252"), "a.txt is not UTF-8 text: it has 0xe9"),
        ("a.log", b"x" * (MAX_ATTACHMENT_BYTES + 1), "a.log is over the limit of 2 MB"),
        ("a.docx", b"PK\3\4\0", "a.docx is neither text nor a PDF. Export it"),
        ("a.png", b"\x89PNG", "a.png is an image. Attach it with --image"),
        ("a.pdf", b"<html>Sign in", "a.pdf is not a PDF"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 7 else "",
)
def test_what_cannot_be_attached_is_refused_by_its_short_name(name, data, message):
    write({name: data})
    with pytest.raises(UsageError, match=f"^{message}"):
        read(name)


@pytest.mark.parametrize(
    ("name", "label", "text"),
    [
        ("n.txt:2-3", "n.txt (lines 2-3)", "2\n3"),
        ("n.txt#L2-L3", "n.txt (lines 2-3)", "2\n3"),
        ("n.txt:3", "n.txt (line 3)", "3"),
        ("n.txt:3-", "n.txt (lines 3-4)", "3\n4"),
        ("n.txt:3-99", "n.txt (lines 3-4)", "3\n4"),
        ("n.txt#L1", "n.txt#L1", "a file of that name"),
        ("[id].txt", "[id].txt", "no glob"),
    ],
)
def test_a_range_takes_those_lines(name, label, text):
    write({"n.txt": "1\n2\n3\n4\n", "n.txt#L1": "a file of that name", "[id].txt": "no glob"})
    assert read(name) == (label, text)


def test_a_range_reaches_into_a_large_file_and_a_wrong_one_is_refused(monkeypatch):
    write({"log": "x" * MAX_ATTACHMENT_BYTES + "\nlast\n"})
    assert read("log:2").text == "last"
    refusals = {"log:3": "has 2 lines", "log:0": "from 1", "log:2-1": "first", "log:1-": "2 MB"}
    for name, message in refusals.items():
        with pytest.raises(UsageError, match=message):
            read(name)
    monkeypatch.setattr(reading, "MAX_RANGE_DEPTH", 1000)
    with pytest.raises(UsageError, match="over 1 kB into log"):
        read("log:2")


# ---- Folders and globs ----


@pytest.fixture
def project():
    write(
        {
            "app/.git/HEAD": "ref",
            "app/.gitignore": "out/\n*.trace\n",
            "app/.env": "TOKEN=hunter2",
            "app/deploy.txt": "-----BEGIN RSA PRIVATE KEY-----\nhunter2",
            "app/logo.png": b"\x89PNG\0",
            "app/main.py": "run()\n",
            "app/manual.pdf": "%PDF-1.4",
            "app/out/main.py": "built",
            "app/src/__init__.py": "",
            "app/src/crash.trace": "at 1",
            "app/src/deep/util.py": "```\n",
        }
    )


def test_a_folder_says_what_it_left_out(project):
    folder = read("app")
    assert names_in(folder) == ["app/main.py", "app/src/__init__.py", "app/src/deep/util.py"]
    assert "hunter2" not in folder.text
    assert folder.summary == (
        "app/ (3 files) · left out: .env, deploy.txt (secret); manual.pdf (PDF); "
        ".gitignore, .git/ (hidden); out/, src/crash.trace (ignored); logo.png (not UTF-8)"
    )
    assert list(omissions(read("app/src").block)) == ["leaves out crash.trace (ignored)"]
    assert read("app/src/").left_out == "crash.trace (ignored)"
    assert read("app/.env").text == "TOKEN=hunter2"


def test_a_folder_follows_no_link(project):
    write({"private.txt": "hunter2"})
    Path("app/src/deep/notes.txt").symlink_to(Path("private.txt").absolute())
    Path("app/src/deep/up").symlink_to("..")
    Path("app/src/deep/loop").symlink_to("loop")
    assert read("app/src/deep").summary.endswith("left out: loop, notes.txt, up/ (link)")


@pytest.mark.parametrize(
    ("glob", "names", "left_out"),
    [
        ("app/*.py", ["app/main.py"], ""),
        ("app/*/*/u*.py", ["app/src/deep/util.py"], ".git/ (hidden); out/ (ignored)"),
        ("app/src/**", ["app/src/__init__.py", "app/src/deep/util.py"], "crash.trace (ignored)"),
        ("app/src/**/*.trace", ["app/src/crash.trace"], ""),
        ("app/.*", ["app/.gitignore"], ".env (secret)"),
    ],
)
def test_a_glob_takes_what_it_asks_for(project, glob, names, left_out):
    assert (names_in(read(glob)), read(glob).left_out) == (names, left_out)


def test_a_folder_with_nothing_or_too_much_is_refused(project, monkeypatch):
    write({f"big/{n}.txt": "x" * (MAX_ATTACHMENT_BYTES // 2 + 1) for n in range(2)})
    write({f"papers/{n}.pdf": "%PDF-" for n in range(reading.MAX_PDFS + 1)})
    refusals = {
        "big": "big/ has more text than the limit of 2 MB",
        "papers": "All of papers/ is left out: 0.pdf, 1.pdf, 10.pdf and 18 more (PDF)",
        "papers/*.pdf": "matches over 20 PDFs",
        "app/*.c": "app/*.c matches no file",
        "app:1-2": "app is a folder",
    }
    for name, message in refusals.items():
        with pytest.raises(UsageError, match=re.escape(message)):
            read(name)
    for limit in ("MAX_FILES", "MAX_ENTRIES"):
        with monkeypatch.context() as patch, pytest.raises(UsageError, match="over 2 files"):
            patch.setattr(folders, limit, 2)
            read("app")


# ---- PDFs ----


def test_a_pdf_gives_its_pages_and_names_those_with_no_text():
    writer = pdf_of("Ferry at 9", PICTURE, PICTURE, "Back at 5")
    writer.encrypt("", "owner", algorithm="AES-256")  # it opens freely, and forbids copying
    writer.write("times")
    assert read("times") == (
        "times (4 pages)",
        "[Page 1]\nFerry at 9\n\n[Page 4]\nBack at 5\n\nLeft out: pages 2-3 (only pictures)",
    )
    assert read("times").left_out == "pages 2-3 (only pictures)"
    with pytest.raises(UsageError, match=r"times \(pages 2-3\) has pictures and no text.*OCR"):
        read("times:2-3")


def test_a_locked_or_damaged_pdf_gets_a_true_message():
    writer = pdf_of("Ferry at 9")
    writer.write("a.pdf")
    write({"cut.pdf": Path("a.pdf").read_bytes()[:200]})
    writer.encrypt("password")
    writer.write("locked.pdf")
    for name, message in {"cut.pdf": "is a damaged PDF", "locked.pdf": "needs a password"}.items():
        with pytest.raises(UsageError, match=f"^{name} {message}"):
            read(name)


@pytest.mark.slow
def test_a_pdf_is_held_to_its_limits_and_read_again_when_it_changes(monkeypatch):
    pdf_of("One", "Two", "Three").write("a.pdf")
    monkeypatch.setattr(pdf, "MAX_PAGES", 2)
    with pytest.raises(UsageError, match="has 3 pages, and the limit is 2 at a time"):
        read("a.pdf")
    with pytest.raises(UsageError, match="has 3 pages, so none is number 4"):
        read("a.pdf:4")
    assert read("a.pdf:2-") == ("a.pdf (pages 2-3)", "[Page 2]\nTwo\n\n[Page 3]\nThree")

    pdf_of("Uno", "Dos").write("a.pdf")
    data = Path("a.pdf").read_bytes()
    start = data.rindex(b">>\nstream\n") + 12
    write({"a.pdf": data[:start] + b"\xff" * 8 + data[start + 8 :]})
    assert read("*.pdf").summary == "*.pdf (1 file) · left out: a.pdf (some pages)"
    assert read("a.pdf").text == "[Page 1]\nUno\n\nLeft out: page 2 (damaged)"
    monkeypatch.setattr(pdf, "MAX_SECONDS", 0)
    with pytest.raises(UsageError, match="was not read within the limit"):
        read("a.pdf:1")


# ---- `run --file` ----


def test_run_attaches_the_same_text_and_warns_of_what_is_left_out(project, cli, result):
    flags = ["--file", "app/src", "--file", "app/main.py:1", "--prompt", "Why?", "--gen", 0]
    prompt = attach("Why?", [read("app/src").block, read("app/main.py:1").block])
    expected = result(DEMO, "--prompt", prompt, "--gen", 0)["prompt_ids"]
    assert result(DEMO, *flags)["prompt_ids"] == expected
    assert "left out: crash.trace (ignored)" in cli("run", DEMO, *flags, "--quiet").err
    for attached in ("app/src/deep/util.py", "app/main.py"):
        assert "--file and --out both name" in cli("run", DEMO, *flags, "--out", attached).err
