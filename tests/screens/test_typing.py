"""What terminals send, and what becomes of it in the prompt."""

import pytest
from driving import drive, idle, on_screen, sees, until
from textual import events

from k3tui.screens.driver import InputDecoder
from k3tui.sessions.store import SessionStore
from k3tui.widgets.fields import MAX_PASTE, LineField

BACKSPACE, LEFT, RIGHT, DELETE, DELETE_WORD = "\x7f", "\x1b[D", "\x1b[C", "\x1b[3~", "\x17"
UNDO = "\x1a"
FARMER, THUMB, FLAG = "👩\u200d🌾", "👍🏽", "🇫🇷"
NUMBERS = "".join(f"{n}\n" for n in range(1, 5001))


def pasted(text):
    return f"\x1b[200~{text}\x1b[201~"


def phrase(text):
    return f"\x1b[0;;{':'.join(str(ord(c)) for c in text)}u"


def decoded(data, size):
    decoder = InputDecoder()
    found = [e for at in range(0, len(data), size) for e in decoder.feed(data[at : at + size])]
    return [*found, *decoder.idle()]


async def arrives(pilot, text):
    """All at once, as over a slow link."""
    for event in decoded(text.encode(), 4096):
        pilot.app.post_message(event)
    await pilot.pause()


@pytest.mark.parametrize("size", [1, 3, 4096])
@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (b"caf\xe9 \xc3\xa9", [*"caf\ufffd é"]),
        (phrase("灯塔很高啊" * 40).encode(), [*"灯塔很高啊" * 40]),
        (f"a{pasted(f'b{LEFT}é{chr(27)}')}c".encode(), ["a", f"b{LEFT}é\x1b", "c"]),
        (b"a\x1b", ["a", "\x1b"]),
    ],
    ids=["latin-1", "input method", "paste", "escape"],
)
def test_bytes_are_read_alike_wherever_they_are_cut(data, expected, size):
    found = decoded(data, size)
    assert [e.text if isinstance(e, events.Paste) else e.character for e in found] == expected


def test_typing_and_pasting_give_exactly_what_was_meant():
    odd = "a\fb\u2028c\x85\x1c\v"
    cases = {
        f"a{FARMER}{THUMB}{FLAG}{BACKSPACE * 3}b": "ab",
        f"{FARMER}\u3000\xa0{THUMB}{LEFT}x{RIGHT}y": f"{FARMER}\u3000\xa0x{THUMB}y",
        f"{FARMER}a{LEFT * 2}{DELETE}": "a",
        pasted(f"{odd}\r\nd\re"): f"{odd}\nd\ne",
        f"{pasted(odd)}\x15{UNDO}": odd,
        f"a{pasted(NUMBERS)}b{LEFT * 2}c": f"ac{NUMBERS}b",
        f"a{pasted(NUMBERS)}{BACKSPACE}": "a",
        f"a{pasted(NUMBERS)}{DELETE_WORD}": "a",
        f"{pasted(NUMBERS)}{BACKSPACE}{UNDO}": NUMBERS,
        f"{pasted(NUMBERS)}{BACKSPACE}{pasted(NUMBERS[2:])}": NUMBERS[2:],
    }

    async def script(pilot, main):
        for keys, expected in cases.items():
            main.prompt.set_value("")
            await arrives(pilot, keys)
            assert main.prompt.value == expected, ascii(keys[-20:])
            main.prompt.set_value(expected)
            assert main.prompt.value == expected
        await pilot.press("f4")
        await arrives(pilot, f"{pasted(f'a{FARMER}')}{BACKSPACE}")
        assert pilot.app.screen.query_one(LineField).value == "a"

    drive(script)


def test_a_long_paste_is_folded_costed_and_kept_and_a_huge_one_is_refused():
    text = NUMBERS * 45

    async def first(pilot, main):
        await arrives(pilot, pasted(text) + "!")
        await sees(pilot, "roughly 1,100,000 tokens, of 1,048,576 that fit")
        assert "[Text 1: 225,000 lines, 1,075,185 characters]!" in on_screen(pilot.app)
        *_, huge = decoded(pasted(text * 10).encode(), 1 << 16)
        assert len(huge.text) < MAX_PASTE + (1 << 16)
        pilot.app.post_message(huge)
        await sees(pilot, "Nothing was pasted")

    async def second(pilot, main):
        assert main.prompt.value == f"{text}!" and len(main.prompt.text) < 100
        main.prompt.set_value(NUMBERS)
        await sees(pilot, "Roughly 24,000 new tokens")
        await pilot.press("enter")
        await until(pilot, lambda: main.controller.reply)
        await pilot.press("escape")  # its whole prefill would take minutes
        await idle(pilot)
        assert SessionStore().read(1).path[0].prompt == NUMBERS

    drive(first)
    drive(second)
