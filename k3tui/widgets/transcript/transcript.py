"""Shows a conversation as Markdown or raw text, with paging, search and prefill's progress."""

import time
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import takewhile
from operator import attrgetter, itemgetter

from textual.app import ComposeResult
from textual.binding import Binding
from textual.containers import Horizontal, Vertical
from textual.content import Content
from textual.widgets import Input, Static

from k3tui.scheduler.progress import JobProgress, Phase
from k3tui.sessions.turns import Turn
from k3tui.widgets.fields import LineField
from k3tui.widgets.transcript import passages
from k3tui.widgets.transcript.marks import (
    MAX_MATCHES,
    TINT_LEGEND,
    Mark,
    Tints,
    matches,
    prefill_offset,
    search_pattern,
)
from k3tui.widgets.transcript.pane import Pane
from k3tui.widgets.transcript.passages import (
    FoldKey,
    Page,
    SplitPrompt,
    TurnPart,
    View,
    markdown_passages,
    parts_of,
    passages_of,
    split_prompt,
)

_TYPED = "bold $text-primary"
_NOT_PREFILLED = "not bold $foreground 35%"
_PREFILL_CURSOR = "$warning reverse"
_MATCH = "underline on $warning 25%"
_THIS_MATCH = "bold $background on $warning"
_MIN_TIMED_SECONDS = 2  # a shorter prefill gets no caption


def _prefill_timing(progress: JobProgress) -> str:
    """Says how long a prefill has taken, and at what time of day it should end."""
    left = progress.prefill_seconds
    if progress.elapsed + left < _MIN_TIMED_SECONDS:
        return ""
    minutes, seconds = divmod(int(progress.elapsed), 60)
    elapsed = f"{minutes // 60}:{minutes % 60:02}" if minutes >= 60 else minutes
    form = "%H:%M" if left < 12 * 3600 else "%H:%M on %d %b"
    end = time.strftime(form, time.localtime(time.time() + left))
    return f"Prefilling for {elapsed}:{seconds:02} · first token at about {end}"


class Transcript(Vertical):
    """One page of a conversation, with a caption and a search bar below it.

    An offset counts characters through all the conversation's texts, laid end to end.
    """

    BINDINGS = [
        Binding("escape", "leave_search", "Close"),
        Binding("up", "match(-1)", "Earlier"),
        Binding("down", "match(1)", "Later"),
    ]
    DEFAULT_CSS = """
    Transcript {
        padding-left: 1;
        #caption { display: none; height: 1; color: $foreground-muted; text-wrap: nowrap; }
        #search { display: none; height: 1; background: $panel; }
        #search Static { width: auto; padding: 0 1; color: $text-accent; }
        #search LineField { width: 1fr; background: $panel; background-tint: transparent; }
    }
    """

    def __init__(self) -> None:
        super().__init__()
        self.pane = Pane(self._marks)
        self._caption = Static(id="caption")
        self._count = Static()
        self._query_field = LineField(compact=True)
        self._search = Horizontal(Static("Find"), self._query_field, self._count, id="search")
        self.folded = self.raw = self.tinted = False
        self._path: Sequence[Turn] = ()
        self._busy = self._replies_only = False
        self._prefill: JobProgress | None = None  # of the last turn, until it decodes
        self._parts: list[TurnPart] = []
        self._prompts: dict[Turn, SplitPrompt] = {}  # of the turns in the path
        self._unfolded: set[FoldKey] = set()  # by the user
        self._revealed: set[FoldKey] = set()  # by the search, since they have a match
        self._page = Page()
        self._prefill_offset: int | None = None  # how far prefill has come, while it runs
        self._tints: dict[Turn, Tints] = defaultdict(Tints)
        self._matches: list[tuple[int, int]] = []
        self._match = 0

    def compose(self) -> ComposeResult:
        yield from (self.pane, self._caption, self._search)

    @property
    def text(self) -> str:
        """The text of the shown page, wrapped as it is on the screen."""
        return "\n".join(f"{line.indent}{line.text}".rstrip() for line in self.pane.lines)

    @property
    def _length(self) -> int:
        return self._parts[-1].end if self._parts else 0

    def greet(self, markdown: str) -> None:
        """Shows `markdown` in place of a conversation."""
        self._path = ()
        self._parts = []
        self._prompts = {}
        self._forget_matches()
        self._prefill_offset = None
        self._prefill = None
        self._page = Page()
        self.pane.following = False
        self.pane.show(list(markdown_passages(markdown)))
        self._draw_caption()

    def show(
        self,
        path: Sequence[Turn],
        *,
        busy: bool,
        progress: JobProgress | None = None,
        to_end: bool = False,
        replies_only: bool = False,
    ) -> None:
        """Shows the turns of `path`, and follows prefill or decode unless the user has scrolled."""
        if self._path != list(path):
            self._tints = defaultdict(Tints)
            self._prompts = {turn: self._prompts.get(turn) or split_prompt(turn) for turn in path}
            self._forget_matches()
        if not self._path:
            self.pane.following = True
        self._path = list(path)
        self._busy = busy
        self._prefill = progress if progress and progress.phase is not Phase.DECODE else None
        self._replies_only = replies_only
        if to_end:
            self.pane.following = True
            self._page = Page(self._page.start)
        self._draw()

    def _parts_with(self, unfolded: set[FoldKey]) -> list[TurnPart]:
        view = View(self.raw, self.folded, self._replies_only, unfolded)
        return parts_of(self._path, view, self._prompts)

    def _draw(self) -> None:
        if not self._path:
            return
        self._parts = self._parts_with(self._unfolded | self._revealed)
        positions = self._prefill.to_prefill - self._prefill.prefilled if self._prefill else 0
        prefilled = prefill_offset(self._parts, positions) if positions else None
        was_prefilling = self._prefill_offset is not None
        if prefilled != self._prefill_offset:
            edges = (
                self._length if edge is None else edge for edge in (self._prefill_offset, prefilled)
            )
            self._prefill_offset = prefilled
            self.pane.refresh_between(*sorted(edges))
        follows = self.pane.following and (self._page.is_last or was_prefilling)
        # The last page may grow for a while, so that it does not change while the user reads it.
        outgrown = self._page.is_last and self._length > self._page.start + 4 * passages.PAGE_LENGTH
        if follows or outgrown or self._length < self._page.start:
            self._page = Page.around(self._length if prefilled is None else prefilled, self._length)
        self.pane.show(passages_of(self._parts, self._page, raw=self.raw, busy=self._busy))
        if follows:
            self.pane.go_to(prefilled)
        self._draw_caption()

    def _draw_caption(self) -> None:
        timing = _prefill_timing(self._prefill) if self._prefill else ""
        items = []
        if timing:
            items.append(Content.styled(timing, "$text-warning"))
        if self.raw:
            items.append(Content("Raw text"))
        if self.tinted:
            items.append(TINT_LEGEND)
        self._caption.display = bool(items)
        caption = Content(" · ").join(items)
        if caption != self._caption.content:
            self._caption.update(caption, layout=False)

    def _marks(self, start: int, end: int) -> Iterator[Mark]:
        """Yields the styles to lay over the text between two offsets."""
        later = self._parts[bisect_right(self._parts, start, key=attrgetter("end")) :]
        for part in takewhile(lambda part: part.offset < end, later):
            if part.kind == "prompt" and not part.turn.setup.chat:
                yield Mark(part.offset, part.end, _TYPED)
            elif self.tinted and part.kind in ("reasoning", "answer"):
                yield from self._tints[part.turn].marks(part, start, end)
        if self._prefill_offset is not None:
            yield Mark(self._prefill_offset + 1, self._length, _NOT_PREFILLED)
            yield Mark(self._prefill_offset, self._prefill_offset + 1, _PREFILL_CURSOR)
        first = bisect_right(self._matches, start, key=itemgetter(1))
        for n in range(first, bisect_left(self._matches, end, key=itemgetter(0))):
            yield Mark(*self._matches[n], _THIS_MATCH if n == self._match else _MATCH)

    # ---- Ways to view it ----

    def action_fold(self) -> None:
        self.folded = not self.folded
        self._unfolded.clear()
        self._forget_matches()
        self._draw()

    def action_fold_attachment(self, turn: int, number: int) -> None:
        """Folds or unfolds an attachment, and keeps its label in view."""
        key = (turn, number)
        offset = next(part.offset for part in self._parts if part.key == key)
        self._unfolded = (self._unfolded | self._revealed) ^ {key}
        self._forget_matches()
        self._jump_to(offset)
        self._follow_if_at_end()

    def action_raw(self) -> None:
        self.raw = not self.raw
        self._forget_matches()
        self._draw()

    def action_tint(self) -> None:
        self.tinted = not self.tinted
        self._draw_caption()
        self.pane.refresh()

    def action_page(self, step: int) -> None:
        """Scrolls by a screen, and at either end turns to the next page of a long text."""
        pane = self.pane
        page = self._page
        if step < 0 and pane.scroll_y == 0 and page.start:
            self._show_page(page.earlier(), None)
        elif step > 0 and pane.scroll_y == pane.max_scroll_y and not page.is_last:
            self._show_page(Page.beginning(page.end, self._length), 0)
        elif step > 0 and pane.scroll_y == pane.max_scroll_y:
            pane.following = True
        else:
            pane.scroll_relative(y=step * (pane.size.height - 1), animate=False, immediate=True)
            if not page.is_last:
                pane.following = False

    def _show_page(self, page: Page, offset: int | None) -> None:
        self._page = page
        self.pane.following = False
        self._draw()
        self.pane.go_to(offset)

    def _jump_to(self, offset: int) -> None:
        """Shows `offset`, which counts the text as it is to be folded now."""
        self._parts = self._parts_with(self._unfolded | self._revealed)
        self._show_page(Page.around(offset, self._length), offset)

    def _follow_if_at_end(self) -> None:
        self.pane.following = self._page.is_last and self.pane.is_vertical_scroll_end

    # ---- Searching ----

    @property
    def searching(self) -> bool:
        return self._search.display

    def action_find(self) -> None:
        self._search.display = True
        self._query_field.focus()
        self._find()

    def action_leave_search(self) -> None:
        """Closes the search, and folds again what it unfolded, except where it stopped."""
        self._search.display = False
        if self._matches and self._revealed:
            offset = self._matches[self._match][0]
            index = bisect_right(self._parts, offset, key=attrgetter("end"))
            part = self._parts[index]
            self._unfolded |= {key for key in self._revealed if key == part.key}
            self._forget_matches()
            self._jump_to(self._parts_with(self._unfolded)[index].offset + offset - part.offset)
        self._forget_matches()
        self._follow_if_at_end()
        self.screen.focus_next(self.screen.AUTO_FOCUS or "*")

    def _forget_matches(self) -> None:
        self._matches = []
        self._revealed = set()
        self.pane.lit = range(0)
        self.pane.refresh()

    def on_input_changed(self, event: Input.Changed) -> None:
        event.stop()
        self._find()

    def on_input_submitted(self, event: Input.Submitted) -> None:
        event.stop()
        self.action_match(-1)

    def _find(self) -> None:
        self._match = -1
        self.action_match(0)

    def action_match(self, step: int) -> None:
        """Moves by `step` matches, after searching again in case the text has grown.

        Folded text is searched too, and unfolded if it has a match.
        """
        self._forget_matches()
        pattern = search_pattern(self._query_field.value)
        if pattern:
            parts = self._parts_with(self._unfolded)
            self._revealed = {p.key for p in parts if p.key and pattern.search(p.folded)}
            self._matches = matches(self._parts_with(self._unfolded | self._revealed), pattern)
        found = self._matches
        if found:
            self._match = (self._match + step) % len(found)
            self.pane.lit = range(*found[self._match])
            self._jump_to(self.pane.lit.start)
            more = "+" if len(found) == MAX_MATCHES else ""
            self._count.update(f"{self._match + 1:,} of {len(found):,}{more}")
        else:
            self._draw()
            self._count.update("No match" if pattern else "")
