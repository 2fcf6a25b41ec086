"""Markdown as models write it, among arithmetic, LaTeX, paths and names of code.

CommonMark takes many of their characters for markup, and shows `2*3*4` as `234`. Here a character
is markup only where it can hardly be anything else, and in doubt it is shown as written.
"""

from collections.abc import Callable
from itertools import pairwise, zip_longest

import regex
from markdown_it import MarkdownIt, rules_block, rules_inline
from markdown_it.rules_block import StateBlock
from markdown_it.rules_inline import StateInline
from markdown_it.rules_inline.state_inline import Delimiter
from markdown_it.token import Token

_BlockRule = Callable[[StateBlock, int, int, bool], bool]
_InlineRule = Callable[[StateInline, bool], bool]

_MAX_INLINE_MATH_LINES = 20
_MAX_NESTING = 100  # the parser drops what is nested deeper

# ---- Within a line ----

_CODE = r"(?<!`)(?P<ticks>`+)(?!`).+?(?<!`)(?P=ticks)(?!`)"
_MATH = r"""
    \$\$ [^`]+? \$\$ | \\\[ [^`]+? \\\] | \\\( [^`]+? \\\)
    | (?<![\d\\]) \$ (?: (?!\s) [^$`\n]+ (?<!\s) | [ ] [^$`\n]+ [ ] ) \$ (?!\d)  # not two prices
"""
_VERBATIM = regex.compile(
    rf"""{_MATH}
    | ^ (?: \$\$ | \\\[ ) [^`]* \Z  # display math that is still being written
    | __ \w+ __ | (?<!\w) _ [^\W_]+ _ \w+  # __init__, _private_name_
    | \*\*? (?:kw)?args \b (?!\*) | (?<= \w\( (?:[^()\n]*,[ ]?)? ) \*\*? \w+ (?=[,)])  # f(*a, **b)
    | (?<!\S) \*\*/ [^\s*]+ /\*\*  # a glob
    | \*{{4,}} | _{{4,}} | (?<=["']) [*_] (?=["'])
    """,
    regex.VERBOSE,
)
# A backslash that can only be there to stop markup: \*a pair\*, \$5, and \# or 1\. to begin a line.
_ESCAPE = regex.compile(
    r"""\\ (?:
        (?<= (?:^|[\s(]) (?:\\[*_])* \\ ) (?= [*_] (?:\\[*_])* \w [^\\\n]* (?<!\s) \\[*_] )
        | (?<= (?:^|[\s(]) (?:\\[*_])+ \w [^\\\n]* (?<!\s) (?:\\[*_])* \\ ) (?= [*_] (?!\w|\.\w) )
        | (?<= (?:^|[\s(*]) \\ ) (?= \$\d )
        | (?<= ^\\ ) (?= [-+*>\#]+ [ ] )
        | (?<= ^\d+\\ ) (?= \.[ ] )
    )""",
    regex.VERBOSE | regex.MULTILINE,
)

# These scripts put no space beside emphasis. A single * between two of their words multiplies.
_CJK = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}\p{Thai}ー]"
_CJK_PUNCTUATION = r"[\u3000-\u303f\uff01-\uff0f\uff1a-\uff20\u2014\u2018-\u201d\u2026]"
_OPENS = regex.compile(
    rf"""(?:
        (?<= (?: ^ | [\s(\["'«¿¡\u2013\p{{So}}\ufe0f] | {_CJK_PUNCTUATION} ) [*_~]* )
        | (?<= {_CJK} | \*\*/ | \w[-:] ) (?= \*\* | ~~ )
        | (?= \*\* {_CJK_PUNCTUATION} )
    )
    (?: \*\*+ (?= \.\w | /[\w-]+\*\* )  # **.env** and **/help**, unlike *.py and **/*.py
        | (?: \*++ | _++ | ~++ ) (?! [\s./\\,;:=?)\]] | ["'] (?!\w) )
    )""",
    regex.VERBOSE,
)
_CLOSES = regex.compile(
    rf"""(?<! [\s(\[\\] ) (?:
        (?<! / (?!\*\*) ) (?: \*++ | _++ | ~++ )
        (?= $ | [-\s,;:!?)\]"'»*_~\u2013\p{{So}}] | \.(?!\w) | /\*\* | {_CJK_PUNCTUATION} )
        | (?: \*\*++ | ~~ ) {_CJK}
        | (?<= : | {_CJK_PUNCTUATION} ) \*\*
        | (?<= (?<![\w)\]]) \*\* [^\s*]+ ) \*\* [\p{{L}}(/]  # **B**old, **f**(x)
    )""",
    regex.VERBOSE,
)
# Without a scheme it may be a call, as in handlers[name](event).
_LINK = regex.compile(
    r"!?\[(?:[^\[\]]|\[[^\[\]]*\])+\]\((?:\w+://|mailto:)(?:(?!&#?\w+;)[^\s\\])+\)"
)


def _verbatim(state: StateInline, silent: bool) -> bool:
    """Takes LaTeX, a name with underscores or a run of asterisks as text."""
    match = _VERBATIM.match(state.src, state.pos, state.posMax)
    if not match:
        return False
    if not silent:
        state.pending += match[0]
    state.pos = match.end()
    return True


def _escape(state: StateInline, silent: bool) -> bool:
    """Hides a backslash that only stops markup. Any other is text, as in a path or a regex."""
    if not _ESCAPE.match(state.src, state.pos, state.posMax):
        return False
    if not silent:
        state.push("text", "", 0).content = state.src[state.pos + 1]
    state.pos += 2
    return True


def _find_opener(closer: Delimiter, earlier: list[Delimiter]) -> bool:
    """Whether an open run pairs with `closer`. If so, the open runs between them become text.

    A * never pairs with a **, though *** pairs with either.
    """
    closed = 0
    skipped = []
    for delimiter in reversed(earlier):
        if delimiter.marker != closer.marker:
            continue
        if delimiter.close:
            closed += 1
        elif delimiter.open and closed:
            closed -= 1
        elif delimiter.open and {delimiter.length, closer.length} == {1, 2}:
            skipped.append(delimiter)
        elif delimiter.open:
            for stray in skipped:
                stray.open = False
            return True
    return False


def _at_word_edges(rule: _InlineRule) -> _InlineRule:
    """Lets a rule's delimiters open only at the start of a word, and close only at the end."""

    def strict(state: StateInline, silent: bool) -> bool:
        start, count = state.pos, len(state.delimiters)
        if not rule(state, silent):
            return False
        earlier, run = state.delimiters[:count], state.delimiters[count:]
        closes = bool(_CLOSES.match(state.src, start)) and _find_opener(run[0], earlier)
        opens = bool(_OPENS.match(state.src, start)) and not closes
        for delimiter in run:
            delimiter.open, delimiter.close = opens, closes
        return True

    return strict


def _with_scheme(rule: _InlineRule) -> _InlineRule:
    """Lets a rule make links only to addresses that have a scheme and no title."""

    def strict(state: StateInline, silent: bool) -> bool:
        return bool(_LINK.match(state.src, state.pos)) and rule(state, silent)

    return strict


# ---- Blocks ----

# How a line may begin like a list, a quotation or a heading, and be none.
_NOT_A_MARKER = regex.compile(
    r"""(?: [-+*>] | \#+ ) \s* \Z
    | [-+*] \s+ [-+*] (?:\s|\Z)  # a crontab's fields
    | > [>=] | > \s* [-$]? \d++ (?! [.)]\s )  # a shell's prompt, or a comparison
    """,
    regex.VERBOSE,
)
_SUM = regex.compile(r"(?=.*\d)[-+*/=()$.,\s\d\u00d7]+")
_MATH_OPENER = regex.compile(rf"(?:{_CODE}|{_MATH})(*SKIP)(*FAIL)|\$\$|\\[\[(]", regex.VERBOSE)
_DISPLAY_OPENERS = ("$$", r"\[")
_MATH_CLOSERS = {"$$": "$$", r"\[": r"\]", r"\(": r"\)"}


def _line(state: StateBlock, row: int) -> str:
    """Returns a row of the source, without its indent or the markers of blocks around it."""
    return state.src[state.bMarks[row] + state.tShift[row] : state.eMarks[row]]


def _unless_text(rule: _BlockRule) -> _BlockRule:
    """Keeps a rule from taking a line whose first characters are more likely to be text."""

    def strict(state: StateBlock, start: int, end: int, silent: bool) -> bool:
        if state.level > _MAX_NESTING // 2 or _NOT_A_MARKER.match(_line(state, start)):
            return False
        return rule(state, start, end, silent)

    return strict


def _list(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    """Takes a list, unless its markers are signs: of a sum in a column, or of a diff."""
    if state.sCount[start] < state.blkIndent:  # the next item of a list that has begun
        return rules_block.list_block(state, start, end, silent)
    signs = set()
    for rows in (range(start, end), range(start, -1, -1)):
        for row in rows:
            sign = _line(state, row)[:2]
            if sign not in ("+ ", "- ") or state.sCount[row] != state.sCount[start]:
                break
            signs.add(sign)
    follows_number = start > 0 and _SUM.fullmatch(_line(state, start - 1))
    if len(signs) > 1 or (follows_number and _SUM.fullmatch(_line(state, start)[1:])):
        return False
    return rules_block.list_block(state, start, end, silent)


def _math(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    """Takes LaTeX of several lines as one paragraph, so that none of them starts a block."""
    first = _line(state, start).rstrip()
    opener = _MATH_OPENER.search(first)
    if not opener:
        return False
    is_display = first.startswith(_DISPLAY_OPENERS)
    if not is_display:
        end = min(end, start + _MAX_INLINE_MATH_LINES)
    stop = start + 1
    while opener and stop < end:
        line = _line(state, stop)
        if not line.strip():
            if first not in _DISPLAY_OPENERS:
                break
        elif state.sCount[stop] < state.blkIndent or line.startswith("```"):
            break
        _, closer, rest = line.partition(_MATH_CLOSERS[opener[0]])
        if closer:
            opener = _MATH_OPENER.search(rest)
        stop += 1
    if opener and not is_display:  # display math with no end is still being written
        return False
    if not silent:
        text = state.getLines(start, stop, state.blkIndent, keepLastLF=False)
        state.push("math_open", "", 1).map = [start, stop]
        state.push("inline", "", 0).content = text.strip()
        state.push("math_close", "", -1)
        state.line = stop
    return True


# ---- Tables ----

# Ways to find the pipes between cells, from the most wary to the least.
_SEPARATORS = [
    regex.compile(rf"(?:{_CODE}|{_MATH})(*SKIP)(*FAIL)|{pipe}", regex.VERBOSE)
    for pipe in (r"(?<!\S)\|(?!\S)", r"\([^\s()]*\)(*SKIP)(*FAIL)|(?<!\\)\|")
]
# In code and LaTeX, \| has meanings of its own, unless it stands alone.
_ESCAPED_PIPE = regex.compile(
    rf"""(?:{_MATH}) (*SKIP)(*FAIL)
    | (?<= [\s`] (?:\\\|)* ) \\ (?= \| (?:\\\|)* [\s`] )
    | (?<= ^ [^`]* (?: `[^`]*` [^`]* )* ) \\ (?=\|)
    """,
    regex.VERBOSE,
)


def _cells(row: str, count: int) -> list[str]:
    """Splits a table's row into at most `count` cells. The last takes any that are left over."""
    row = regex.sub(r"^\||(?<!\\)\|$", "", row.strip())
    for separator in _SEPARATORS:
        pipes = [match.start() for match in separator.finditer(row)]
        if len(pipes) >= count - 1:
            break
    edges = [-1, *pipes[: count - 1], len(row)]
    return [_ESCAPED_PIPE.sub("", row[a + 1 : b]).strip() for a, b in pairwise(edges)]


def _table(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    """Takes a table, and splits its rows again: the parser cuts at every pipe, and drops extras."""
    first = len(state.tokens)
    if not rules_block.table(state, start, end, silent):
        return False
    rows: dict[int, list[Token]] = {}
    for token in state.tokens[first:]:
        if token.type == "inline" and token.map:
            rows.setdefault(token.map[0], []).append(token)
    for row, tokens in rows.items():
        cells = _cells(_line(state, row), len(tokens))
        for token, cell in zip_longest(tokens, cells):
            token.content = cell or ""
    return True


class _Parser(MarkdownIt):
    def normalizeLink(self, url: str) -> str:  # noqa: N802
        """Leaves an address as it was written."""
        return url


def make_parser() -> MarkdownIt:
    """Returns a parser of this dialect.

    It leaves out HTML; entities, which can spell control characters; references, which would
    vanish; and underlined headings, which a line would turn into at the "-" of a list below it.
    """
    parser = _Parser("zero", {"maxNesting": _MAX_NESTING})
    parser.enable(["blockquote", "code", "fence", "heading", "hr", "list", "table"])
    parser.enable(["backticks", "emphasis", "escape", "image", "link", "newline", "strikethrough"])
    parser.disable("text_join")  # so that every run of text can be found in the source as it is

    blocks = parser.block.ruler  # `alt` names the blocks that a rule may interrupt
    blocks.at("table", _table, {"alt": ["paragraph"]})
    blocks.at("list", _unless_text(_list), {"alt": ["paragraph", "blockquote"]})
    blocks.at("heading", _unless_text(rules_block.heading), {"alt": ["paragraph", "blockquote"]})
    blocks.at(
        "blockquote",
        _unless_text(rules_block.blockquote),
        {"alt": ["paragraph", "blockquote", "list"]},
    )
    blocks.before("paragraph", "math", _math, {"alt": ["paragraph"]})

    inlines = parser.inline.ruler
    inlines.before("escape", "verbatim", _verbatim)
    inlines.at("escape", _escape)
    inlines.at("emphasis", _at_word_edges(rules_inline.emphasis.tokenize))
    inlines.at("strikethrough", _at_word_edges(rules_inline.strikethrough.tokenize))
    inlines.at("link", _with_scheme(rules_inline.link))
    inlines.at("image", _with_scheme(rules_inline.image))
    return parser
