"""Finds stop strings in text that arrives in pieces."""

from collections.abc import Sequence

_FIRST_PLACEHOLDER = 0xD800  # the first surrogate: decoded text never has one


class StopMatcher:
    """Passes text on up to the first stop string, and holds back what may be the start of one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._placeholders: dict[str, str] = {}  # one character for each hidden token, by spelling
        self._with_placeholders = stops
        self._max_length = max(map(len, stops), default=0)
        self._tail = ""  # the end of the text so far, whether passed on or held
        self._held = ""
        self.matched = ""  # the stop string that has ended the text

    @property
    def held(self) -> str:
        """The text that is held back."""
        return self._visible(self._held)

    def add_context(self, text: str) -> None:
        """Takes text that a stop string may begin in, without searching it or passing it on."""
        if self._max_length:
            self._tail = (self._tail + text)[-self._max_length :]

    def push(self, new: str) -> str:
        """Takes more text, and returns the text that is now known to precede any stop string."""
        if not self._stops:
            return new
        if self.matched:
            return ""
        stops = dict(zip([*self._stops, *self._with_placeholders], [*self._stops] * 2, strict=True))
        text = self._tail + new
        new_start = len(self._tail)
        held_start = new_start - len(self._held)
        self.add_context(new)

        places = {stop: text.find(stop, max(new_start - len(stop) + 1, 0)) for stop in stops}
        found = [stop for stop in stops if places[stop] >= 0]
        if found:
            first = min(found, key=places.__getitem__)
            self.matched = stops[first]
            self._held = ""
            return self._visible(text[held_start : places[first]])

        end = held_start
        while not any(stop.startswith(text[end:]) for stop in stops):
            end += 1
        self._held = text[end:]
        return self._visible(text[held_start:end])

    def push_hidden(self, spelling: str) -> str:
        """Like `push`, for a token that is not shown. A stop string must spell all of it."""
        if not any(spelling in stop for stop in self._stops):
            return ""
        if spelling not in self._placeholders:
            placeholder = chr(_FIRST_PLACEHOLDER + len(self._placeholders))
            self._placeholders[spelling] = placeholder
            self._with_placeholders = [
                stop.replace(spelling, placeholder) for stop in self._with_placeholders
            ]
        return self.push(self._placeholders[spelling])

    def flush(self) -> str:
        """Returns the text that was held back, once no more will come."""
        held = self.held
        self._held = ""
        return held

    def _visible(self, text: str) -> str:
        for placeholder in self._placeholders.values():
            text = text.replace(placeholder, "")
        return text
