"""Lays out a piece of Markdown. A link is only text, with its address beside it."""

import re
from collections.abc import Iterable, Iterator
from itertools import accumulate, zip_longest

from markdown_it.tree import SyntaxTreeNode as Node
from pygments.token import Token
from rich.cells import cell_len
from textual.highlight import HighlightTheme, highlight

from k3tui.text import printable_in_place
from k3tui.widgets.transcript.dialect import make_parser
from k3tui.widgets.transcript.lines import PROSE_WIDTH, Line, Span, wrap
from k3tui.widgets.transcript.pieces import TextPiece

_PARSER = make_parser()

_MUTED = "$foreground-muted"
_RULE = "$foreground 25%"
_CODE = "on $surface"
_HEADINGS = {"h1": "bold underline $text-accent", "h2": "bold $text-accent"}
_INLINE = {
    "strong": "bold",
    "em": "italic",
    "s": "strike",
    "link": "underline $text-secondary",
    "image": "underline $text-secondary",
    "code_inline": "$text-warning on $foreground 7%",
}
_MIN_WIDTH = 8  # columns; deeper blocks are indented no further


class _Syntax(HighlightTheme):
    STYLES = {
        Token.Comment: "italic $foreground-muted",
        Token.Comment.Preproc: "$text-accent",
        Token.Generic.Deleted: "$text-error",
        Token.Generic.Heading: "bold",
        Token.Generic.Inserted: "$text-success",
        Token.Generic.Subheading: "$text-secondary",
        Token.Keyword: "bold $text-accent",
        Token.Keyword.Constant: "$text-warning",
        Token.Keyword.Type: "$text-secondary",
        Token.Name.Attribute: "$text-secondary",
        Token.Name.Builtin: "$text-secondary",
        Token.Name.Class: "bold $text-primary",
        Token.Name.Decorator: "$text-warning",
        Token.Name.Function: "$text-primary",
        Token.Name.Tag: "$text-primary",
        Token.Name.Variable: "$text-secondary",
        Token.Number: "$text-warning",
        Token.Operator.Word: "bold $text-accent",
        Token.String: "$text-success",
    }


def markdown_lines(piece: TextPiece, width: int) -> list[Line]:
    """Renders a piece of Markdown as lines of at most `width` cells."""
    source = piece.opener + piece.text
    layout = _Layout(source, piece.offset - len(piece.opener), max(width - PROSE_WIDTH, 0))
    lines = list(layout.blocks(Node(_PARSER.parse(source)), width))
    # The opener's own lines were shown by an earlier piece.
    repeated = [n for n, line in enumerate(lines) if piece.opener and 0 <= line.end <= piece.offset]
    return lines[max(repeated, default=-1) + 1 :]


class _Layout:
    """Walks the syntax tree of `source`, which starts at `offset`, and yields styled lines.

    Code and tables take the whole width. Prose leaves `gutter` columns free on the right.
    """

    def __init__(self, source: str, offset: int, gutter: int) -> None:
        self._gutter = gutter
        self._source = source
        self._offset = offset
        self._rows = source.split("\n")
        self._starts = list(accumulate((len(row) + 1 for row in self._rows), initial=0))
        self._cursor = 0

    def _span(self, text: str, style: str = "") -> Span:
        """Returns a span for `text`, with the offset at which it next occurs in the source.

        The parser gives only line numbers, but it yields runs of text in the source's order.
        """
        found = self._source.find(text, self._cursor)
        if found < 0:
            return Span(text, style)
        self._cursor = found + len(text)
        return Span(text, style, self._offset + found)

    # ---- Blocks ----

    def blocks(self, parent: Node, width: int) -> Iterator[Line]:
        for node in parent.children:
            row = node.map[0] if node.map else 0
            first = node is parent.children[0] and not parent.is_root
            if row and not first and not self._rows[row - 1].strip(" \t>"):
                yield Line()
            self._cursor = self._starts[row]
            yield from self._block(node, width)

    def _block(self, node: Node, width: int) -> Iterable[Line]:
        prose_width = max(width - self._gutter, min(width, PROSE_WIDTH // 2))
        match node.type:
            case "paragraph" | "math":
                return wrap(self._inline(node), prose_width)
            case "heading":
                return wrap(self._inline(node, _HEADINGS.get(node.tag, "bold")), prose_width)
            case "fence" | "code_block":
                return self._code(node, width)
            case "table":
                return self._table(node, width)
            case "hr":
                row = self._rows[node.map[0] if node.map else 0]
                written = row[row.find(node.markup[0]) :].strip()
                if " " in written:  # it may be a crontab's five stars
                    return wrap([self._span(written)], width)
                return [Line((Span("─" * prose_width, _RULE),))]
            case "blockquote" if width > _MIN_WIDTH:
                return [
                    line.with_margin(Span("┃ ", _RULE)) for line in self.blocks(node, width - 2)
                ]
            case "list_item":
                return self._item(node, width)
        return self.blocks(node, width)

    def _item(self, node: Node, width: int) -> Iterator[Line]:
        bullet = "• " if node.level < 2 else "◦ "
        if node.info or node.markup == "+":  # an item's number, or what may be a sign
            bullet = f"{node.info}{node.markup} "
        if width - len(bullet) < _MIN_WIDTH:
            yield from wrap([Span(bullet, "$text-accent")], width)
            yield from self.blocks(node, width)
            return
        first, *rest = list(self.blocks(node, width - len(bullet))) or [Line()]
        spans = (Span(bullet, "$text-accent"), *first.margin, *first.spans)
        yield first._replace(spans=spans, margin=())
        yield from (line.with_margin(Span(" " * len(bullet))) for line in rest)

    def _code(self, node: Node, width: int) -> Iterator[Line]:
        language = "".join(node.info.split()[:1])
        lines: list[Line] = []
        if language:
            lines += wrap([self._span(node.info.strip(), f"italic {_MUTED}")], width - 2)
        if node.type == "fence" and node.map:
            self._cursor = self._starts[node.map[0] + 1]
        rows = node.content.removesuffix("\n").split("\n")
        code = printable_in_place("\n".join(rows)).replace("\ufeff", " ")  # the lexer drops a BOM
        coloured = highlight(code, language=language or "text", theme=_Syntax, tab_size=0)
        for row, content in zip_longest(rows, coloured.split("\n", allow_blank=True)):
            whole = self._span(row or "")
            spans = []
            done = 0
            if content:
                for start, end, style in content.spans[1:]:  # the first covers the whole row
                    spans.append(whole.part(done, start))
                    spans.append(whole.part(start, end)._replace(style=str(style)))
                    done = end
            lines += wrap([*spans, whole.part(done, len(whole.text))], width - 2)
        return (line._replace(background=_CODE).with_margin(Span(" ", _CODE)) for line in lines)

    def _table(self, node: Node, width: int) -> Iterator[Line]:
        rows = [row.children for section in node.children for row in section.children]
        styles = {"th": "bold $text-accent", "td": ""}
        cells = [[list(self._inline(cell, styles[cell.type])) for cell in row] for row in rows]
        natural_widths = [max(map(_width, column)) or 1 for column in zip(*cells, strict=True)]
        room = width - 3 * len(natural_widths) + 1
        max_column = next(
            (n for n in range(room, 3, -1) if sum(min(w, n) for w in natural_widths) <= room), 0
        )
        if not max_column:  # too many columns to stand side by side
            for row in cells:
                yield from wrap((s for cell in row for s in (*cell, Span(" │ ", _RULE))), width)
            return
        widths = [min(w, max_column) for w in natural_widths]
        aligns = [str(cell.attrs.get("style", "")) for cell in rows[0]]
        rule = Line((Span("┼".join("─" * (w + 2) for w in widths), _RULE),))
        for number, row in enumerate(cells):
            if number == 1 or (number and widths != natural_widths):
                yield rule
            for across in zip_longest(*map(wrap, row, widths), fillvalue=Line()):
                padded = map(_padded, across, widths, aligns)
                _, *spans = (span for cell in padded for span in (Span("│", _RULE), *cell))
                yield Line(tuple(spans))

    # ---- Within a line ----

    def _inline(self, parent: Node, style: str = "") -> Iterator[Span]:
        for node in parent.children:
            own = f"{style} {_INLINE.get(node.type, '')}".strip()
            if node.type in ("softbreak", "hardbreak"):  # models intend their line breaks to show
                yield Span("\n")
            elif node.type in ("link", "image"):
                words = list(self._inline(node, own))
                yield from words
                address = str(node.attrs.get("href", node.attrGet("src") or ""))
                if address != "".join(word.text for word in words):
                    yield from (Span(" (", _MUTED), self._span(address, _MUTED), Span(")", _MUTED))
            elif node.children or node.is_nested:
                yield from self._inline(node, own)
            else:  # a line at a time, since the source may indent each line of LaTeX
                for text in filter(None, re.split("(\n)", node.content)):
                    yield self._span(text, own)


def _width(spans: Iterable[Span]) -> int:
    return max(cell_len(line.text) for line in wrap(spans, 10_000))


def _padded(line: Line, width: int, align: str) -> list[Span]:
    """Returns a table cell's line, aligned in `width` cells with a space on each side."""
    spans = list(line.spans)
    if line.continues and spans:
        spans[-1] = spans[-1]._replace(text=spans[-1].text.rstrip())
    spare = width - sum(cell_len(span.text) for span in spans)
    if align.endswith("right"):
        left = spare
    elif align.endswith("center"):
        left = spare // 2
    else:
        left = 0
    return [Span(" " * (left + 1)), *spans, Span(" " * (spare - left + 1))]
