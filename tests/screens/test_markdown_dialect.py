"""The display never drops a character that changes the meaning, and still renders real markup."""

# ruff: noqa: RUF001

import random
import re
from itertools import groupby

import pytest

from k3tui.widgets.transcript import pieces
from k3tui.widgets.transcript.lines import PROSE_WIDTH
from k3tui.widgets.transcript.passages import markdown_passages

# Each of these is shown as written, wherever in a line it stands.
LITERALS = r"""
2*3*4
2**3 + 2**4
a*b*c
x**2 + y**2
(a+b)*(c+d)*e
3 * 4 * 5
长*宽*高
5~~10
f(*a, **b)
**kwargs
COUNT(*)
*.py
src/*.c
**/*.py
**/test/**
.*foo.*
"*"
a *= 2
__init__.py
__name__
_private_name_
snake_case_name
(____)
C:\Users\ann\.cache
C:\_temp\*.txt
\\nas\share
\d+\.\d+
a\|b
handlers[name](event)
[a](http://b.example "title")
List<String>
&amp;
\(\{a, b\}\)
\(a *b* c\)
$\hat{y}_{i} + \hat{x}_{j}$
$a *b* _c_$
$\|x\|$
$$x_1 *y* \\ z$$
\[1 & 2 \\ 3 & 4\]
""".strip().splitlines()
MARKUP = {
    "**bold words**": "bold words",
    "*slanted*": "slanted",
    "_slanted_": "slanted",
    "__bold words__": "bold words",
    "***both***": "both",
    "~~struck~~": "struck",
    "`a*b*_c_`": "a*b*_c_",
    "[site](https://a.example/b%20c)": "site (https://a.example/b%20c)",
}


def lines_of(markdown, width=80):
    return [line for passage in markdown_passages(markdown) for line in passage.lines(width)]


def shown(markdown, width=80):
    return "\n".join(f"{line.indent}{line.text}".rstrip() for line in lines_of(markdown, width))


def bold(markdown):
    spans = (span for line in lines_of(markdown) for span in line.spans)
    runs = groupby(spans, lambda span: "bold" in span.style)
    return ["".join(span.text for span in run) for is_bold, run in runs if is_bold]


@pytest.mark.parametrize(
    "text",
    [
        *LITERALS,
        "\\[\n\\begin{pmatrix} 1 & 2 \\\\ 3 & 4 \\end{pmatrix}\n\\]",
        "$$\nx\n- y\n\n# z\n$$",
        "So $$x\n- y$$ and \\(a\n* b\\)",
        "$$\nx *a*\n- y",  # still being written
        "12\n- 5\n+ 30",
        "- old\n+ new",
        "+ quick",
        "* * * * *",
        "* * * * * backup.sh",
        ">>> 1 + 1",
        ">= 5",
        "> 100 is high",
        "1) first",
        "make \\\nall",
        "*",
        "#",
    ],
)
def test_what_is_no_markup_is_shown_as_written(text):
    assert shown(text) == text


@pytest.mark.parametrize(
    ("markdown", "text", "words"),
    [
        ("a **bold** word", "a bold word", ["bold"]),
        (
            "**注意：**请先保存。这是**“重点”**内容。",
            "注意：请先保存。这是“重点”内容。",
            ["注意：", "“重点”"],
        ),
        ("这是**bold**内容", "这是bold内容", ["bold"]),
        ("**Note:**text, (**a**), **b**/**c**.", "Note:text, (a), b/c.", ["Note:", "a", "b", "c"]),
        ("**B**old **.env** **src/**", "Bold .env src/", ["B", ".env", "src/"]),
        ("- 1\n- 2", "• 1\n• 2", []),
        ("**use *p here**", "use *p here", ["use *p here"]),
        ("**$5** or **$10**", "$5 or $10", ["$5", "$10"]),
        ('**"Yes"**, **(no)** **`x`**', '"Yes", (no) x', ['"Yes"', "(no)", "x"]),
        (r"\*stars\* and \*\*more\*\* cost \$5", "*stars* and **more** cost $5", []),
    ],
)
def test_real_emphasis_is_rendered(markdown, text, words):
    assert (shown(markdown), bold(markdown)) == (text, words)


@pytest.mark.parametrize(
    ("row", "cells"),
    [
        ("| `ls | wc -l` | counts files |", ["ls | wc -l", "counts files"]),
        (r"| `ls \| wc` | `a\|b` |", ["ls | wc", r"a\|b"]),
        ("| P(A|B) | a chance |", ["P(A|B)", "a chance"]),
        ("|P(A|B)|a chance|", ["P(A|B)", "a chance"]),
        (r"| P(A\|B) | $\|x\|$ |", ["P(A|B)", r"$\|x\|$"]),
        ("| |x| | size |", ["|x|", "size"]),
        ("| a | b | c |", ["a", "b | c"]),
        ("| a |", ["a", ""]),
    ],
)
def test_a_table_loses_no_cell(row, cells):
    last = shown(f"| x | y |\n|---|---|\n{row}").split("\n")[-1]
    assert [cell.strip() for cell in last.split("│")] == cells


def test_any_mix_of_literals_and_markup_loses_only_the_markup():
    rng = random.Random(22)
    frames = ["Say {}", "## Say {}", "- Say {}", "1. Say {}", "> Say {}", "Say **so {} so**"]
    for _ in range(400):
        words = rng.choices([*LITERALS, *MARKUP], k=rng.randint(1, 5))
        separator = rng.choice([" ", ", ", " and "])
        markdown = rng.choice(frames).format(separator.join(words))
        expected = separator.join(MARKUP.get(word, word) for word in words)
        assert "".join(expected.split()) in "".join(shown(markdown).replace("┃", "").split())


def test_any_text_keeps_its_letters_and_digits_in_order():
    rng = random.Random(22)
    fragments = [
        *("\n", "\n\n", " ", "    ", "# ", "- ", "+ ", "7. ", "> ", "```", "`", "*", "**", "_"),
        *("\\", "$", "$$", "\\[", "\\]", "|", "\n|h|\n|-|\n", "[", "](", "](x://y", ")", '"'),
        *("a", "b", "2", "字"),
    ]
    for _ in range(1000):
        markdown = "".join(rng.choices(fragments, k=rng.randint(1, 25)))
        written, kept = (re.findall(r"[^\W_]", text) for text in (markdown, shown(markdown, 200)))
        assert kept == written, markdown


def test_nothing_is_lost_however_deeply_it_is_nested():
    assert re.findall(r"\d|end", shown("1. " * 120 + "end", 40)) == [*"1" * 120, "end"]


@pytest.mark.parametrize("text", ["$$\n" + "x\n- y\n" * 40 + "$$", "ab - cd " * 60])
def test_a_cut_between_pieces_makes_no_bullet(text, monkeypatch):
    monkeypatch.setattr(pieces, "MAX_PIECE_LENGTH", 100)
    assert shown(text).split() == text.split()


def test_prose_stays_readable_on_a_wide_screen_and_code_takes_its_width():
    words = "word " * 30
    for markdown in (words, f"- {words}", f"> {words}"):
        assert PROSE_WIDTH - 6 < max(map(len, shown(markdown, 200).split("\n"))) <= PROSE_WIDTH
    assert shown(f"```\n{words}", 200).strip() == words.strip()
