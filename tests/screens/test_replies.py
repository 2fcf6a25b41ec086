"""How a conversation reads: Markdown, pages, searching, selecting and tints."""

import re
from itertools import count, islice

import pytest
from driving import Gate, drive, new_app, on_screen, sees, send, until
from hypothesis import given, settings
from hypothesis import strategies as st
from rich.cells import cell_len
from textual.geometry import Offset
from textual.selection import Selection

from k3tui import Progress
from k3tui.sessions.turns import StoredToken
from k3tui.widgets.transcript import passages, pieces
from k3tui.widgets.transcript.fences import TextBlock, split_code
from k3tui.widgets.transcript.passages import markdown_passages

CONTROLS = re.compile("[\0-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
FRAGMENTS = [
    *("\n", "\n\n", "\r\n", "\t", " ", "word ", "日本語", "# ", "- ", "1. ", "> ", "    ", "---"),
    *("```", "```py\n", "`", "**", "_", "~~", "\\", "| a | b |\n|-|-:|\n", "|", "[", "](", ")"),
    *("\x1b[2J", "\x9b", "\0", "\r", "\u202e", "&#x202e;", "%1B", "<b>", "![x](y)", "\ufeff"),
]


def lines_of(markdown, width=40):
    return [line for passage in markdown_passages(markdown) for line in passage.lines(width)]


def shown(markdown, width=40):
    return [f"{line.indent}{line.text}".rstrip() for line in lines_of(markdown, width)]


def write(main, text, channel="answer"):
    main.controller.session.append(StoredToken(1, text, channel), "")


def say(main, prompt, answer):
    main.controller.conversation.say(prompt, main.controller.setup)
    write(main, answer)
    main.redraw(to_end=True)


def styled(app):
    return [segment for strip in app.screen._compositor.render_strips() for segment in strip]


def style_of(app, words):
    return [segment.style for segment in styled(app) if words in segment.text][-1]


# ---- Markdown ----


@pytest.mark.parametrize(
    ("markdown", "lines"),
    [
        ("# Title\n\nSome **bold** and `code`", ["Title", "", "Some bold and code"]),
        ("- a\n  - b\n\n3. c", ["• a", "  ◦ b", "", "3. c"]),
        ("> a\n> b", ["┃ a", "┃ b"]),
        ("| a | n |\n|---|--:|\n| bc | 10 |", [" a  │  n", "────┼────", " bc │ 10"]),
        ("```py\nx = **1**\n\ny", [" py", " x = **1**", "", " y"]),
        ("[bank](http://thief.example)", ["bank (http://thief.example)"]),
        ("<b>x</b> &#x202e; [a]: b", ["<b>x</b> &#x202e; [a]: b"]),
    ],
)
def test_markdown(markdown, lines):
    assert shown(markdown) == lines


def test_code_is_coloured_by_its_language():
    styles = {s.text: s.style for s in lines_of("```python\nreturn 'a' # b")[-1].spans}
    assert len({styles["return"], styles["a"], styles["# b"], styles[" "]}) == 4


@settings(max_examples=150)
@given(st.lists(st.sampled_from(FRAGMENTS), max_size=30).map("".join), st.integers(20, 60))
def test_any_markdown_fits_its_width_and_has_no_control_character(markdown, width):
    for line in shown(markdown, width):
        assert cell_len(line) <= width and not CONTROLS.search(line)


@pytest.mark.parametrize(("opening", "row"), [("```c\n", "n = {};\n"), ("", "{}. item\n")])
def test_a_block_that_is_laid_out_in_pieces_reads_as_one(opening, row, monkeypatch):
    markdown = opening + "".join(map(row.format, range(1, 60)))
    whole = shown(markdown)
    monkeypatch.setattr(pieces, "MAX_PIECE_LENGTH", 100)
    assert len(list(markdown_passages(markdown))) > 4 and shown(markdown) == whole


def test_code_is_found_even_while_its_fence_is_open():
    assert split_code("a\n```py\nx\n\ny") == [TextBlock("a", None), TextBlock("x\n\ny", "py")]
    assert split_code("````\n```\n````\nb") == [TextBlock("```", ""), TextBlock("b", None)]
    assert split_code("1. a\n   ~~~c x=1\n   y\n   ~~~") == [
        TextBlock("1. a", None),
        TextBlock("y", "c"),
    ]
    assert split_code("a ```b``` c\n") == [TextBlock("a ```b``` c\n", None)]


# ---- In the app ----


@pytest.mark.parametrize("mode", ["continuation", "chat"])
def test_only_chat_is_rendered_and_raw_text_is_a_key_away(mode):
    async def script(pilot, main):
        say(main, "Hello", " a **bold** word")
        await sees(pilot, "a bold word" if mode == "chat" else "a **bold** word")
        await pilot.press("f3")
        assert "a **bold** word" in on_screen(pilot.app)

    drive(script, new_app(mode=mode))


def test_links_and_escapes_in_a_reply_do_nothing(monkeypatch):
    reply = "[here](http://a.example/%1B%E2%80%AE) \x1b]8;;http://b.example\x07 [@click=app.quit]q"

    async def script(pilot, main):
        monkeypatch.setattr(pilot.app, "open_url", pytest.fail)
        say(main, "Hello", f"{reply}\n\n|{reply}|\n|-|\n\n```{reply}\n{reply}")
        await sees(pilot, "here (http://a.example/%1B%E2%80%AE) ␛]8;;http://b.example␇ [@click=")
        pane = main.transcript.pane
        for segment in (s for y in range(pane.size.height) for s in pane.render_line(y)):
            assert not (CONTROLS.search(segment.text) or segment.style.link)
            assert "@click" not in segment.style.meta
        await pilot.click(pane, (1, 2))
        assert pilot.app.is_running

    drive(script, new_app(mode="chat"), size=(160, 40))


def test_a_selection_is_copied_without_margins_or_the_breaks_of_wrapping():
    words = " ".join(["many words"] * 12)

    async def script(pilot, main):
        say(main, "Hello", f"> {words}\n\n```\nls\x1b\n```")
        await pilot.pause()
        main.selections = {main.transcript.pane: Selection(Offset(0, 2), Offset(9, 5))}
        await pilot.press("ctrl+c")
        assert pilot.app.clipboard == f"{words}\n\nls␛"

    drive(script, new_app(mode="chat"), size=(80, 24))


def test_a_search_finds_words_on_any_page_through_their_emphasis(monkeypatch):
    monkeypatch.setattr(passages, "PAGE_LENGTH", 200)

    async def script(pilot, main):
        say(main, "Hello", "Old **red** fox\n\n" + "filler\n\n" * 100 + "New red fox")
        await pilot.press("ctrl+f", *"RED fox")
        await sees(pilot, "2 of 2")
        assert style_of(pilot.app, "red fox").bgcolor != style_of(pilot.app, "New").bgcolor
        await pilot.press("enter")
        assert "1 of 2" in on_screen(pilot.app) and "Old red fox" in on_screen(pilot.app)
        await pilot.press("x")
        await sees(pilot, "No match")
        await pilot.press("escape", "y")
        assert main.prompt.value == "y"

    drive(script, new_app(mode="chat"))


def test_each_token_is_tinted_by_its_own_probability():
    async def script(pilot, main):
        await send(pilot, "Once")
        await pilot.press("ctrl+s")
        pane, tokens = main.transcript.pane, main.controller.session.path[0].tokens
        segments = (s for y in range(pane.size.height) for s in pane.render_line(y))
        ground = pane.visual_style.rich_style.bgcolor
        tinted = "".join(s.text for s in segments if s.style.bgcolor != ground)
        unlikely = [token.text for token in tokens if token.score.probability < 0.8]
        assert 0 < len(unlikely) < len(tokens) and tinted == "".join(unlikely).replace("\n", "")

    drive(script)


def test_a_prompt_lights_up_as_far_as_it_has_been_prefilled(monkeypatch):
    gate = Gate(monkeypatch, after=0)

    async def script(pilot, main):
        main.prompt.set_value("The king " + "and the king " * 9 + "slept")
        await pilot.press("enter")
        await until(pilot, lambda: gate.reached)
        before = style_of(pilot.app, "slept").color
        gate.progress = Progress(main.controller.context, 6, 0.5, 60)
        await until(pilot, lambda: not gate.progress)
        await sees(pilot, "first token at about")
        edge = next(s for s in main.transcript.pane.render_line(0) if s.style.reverse)
        assert edge.style.meta["offset"][0] in range(60, 70)
        assert style_of(pilot.app, "The king and").color != before
        assert style_of(pilot.app, "slept").color == before

    drive(script, size=(180, 40))


def test_scrolling_back_holds_its_place_while_text_arrives():
    async def script(pilot, main):
        pane = main.transcript.pane
        say(main, "line\n" * 80, "")
        await pilot.pause()
        assert pane.scroll_y == pane.max_scroll_y > 0
        await pilot.press("pageup")
        held = pane.scroll_y
        for following in (False, True):
            write(main, "\nmore" * 3)
            main.redraw()
            await pilot.pause()
            assert pane.scroll_y == (pane.max_scroll_y if following else held)
            await pilot.press("pagedown", "pagedown")

    drive(script)


@pytest.mark.parametrize("mode", ["continuation", "chat"])
def test_a_long_text_is_drawn_a_page_at_a_time_and_all_of_it_can_be_read(mode, monkeypatch):
    monkeypatch.setattr(passages, "PAGE_LENGTH", 150)

    def digits(text):
        return "".join(filter(str.isdigit, re.sub(r"Reasoning, \d+|· \d+ tokens", "", text)))

    async def script(pilot, main):
        transcript, numbers = main.transcript, map(str, count())
        for _ in range(2):
            prompt, thought, code, rest = ("\n".join(islice(numbers, 40)) for _ in range(4))
            main.controller.conversation.say(prompt, main.controller.setup)
            write(main, thought, "reasoning" if mode == "chat" else "answer")
            write(main, f"\n```\n{code}\n```\n{rest}")
        main.redraw(to_end=True)
        pages = [transcript.text]
        while "Earlier text" in pages[0]:
            main.action_page(-1)
            pages = [transcript.text, *pages] if transcript.text != pages[0] else pages
        assert len(pages) > 5 and digits("".join(pages)) == "".join(map(str, range(320)))
        await pilot.press(*["pagedown"] * 2 * len(pages))
        assert transcript.text == pages[-1]

    drive(script, new_app(mode=mode))
