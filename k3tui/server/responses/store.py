"""Keeps recent responses in memory, for `previous_response_id` and `item_reference`.

Ids are random, and nothing lists them, so only the client that was sent an id can use it.
"""

import json
import threading
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass

from k3tui.errors import UsageError
from k3tui.model import Model
from k3tui.server.bodies import MAX_BODY_BYTES, Json
from k3tui.units import MB

MAX_STORED_BYTES = 8 * MB  # of inputs, and as much again of outputs
_BUDGET_SHARE = 0.01  # the same limit, where that is less
_ENTRY_BYTES = 1000  # for an entry's id and bookkeeping


@dataclass(eq=False)
class _Entry:
    data: bytes  # items as JSON, with commas between them


class _RecentItems:
    """Lists of items by an id. Past the limit, those that were used longest ago are dropped."""

    def __init__(self, model: Model) -> None:
        self._engine = model.engine
        self._entries: OrderedDict[str, _Entry] = OrderedDict()
        self._size = 0
        self._lock = threading.Lock()

    def get(self, id_: str) -> bytes | None:
        with self._lock:
            if id_ not in self._entries:
                return None
            self._entries.move_to_end(id_)
            return self._entries[id_].data

    def put(self, id_: str, items: list[Json]) -> None:
        account = self._engine.account
        limit = min(MAX_STORED_BYTES, _BUDGET_SHARE * account.cap(self._engine.budget))
        entry = _Entry(json.dumps(items, ensure_ascii=False)[1:-1].encode(errors="replace"))
        size = len(entry.data) + _ENTRY_BYTES
        if size > limit:
            return
        account.track_job(entry, size)
        with self._lock:
            self._entries[id_] = entry
            self._size += size
            while self._size > limit:
                _, oldest = self._entries.popitem(last=False)
                self._size -= len(oldest.data) + _ENTRY_BYTES


class ResponseStore:
    """Inputs are kept apart from outputs, which are far smaller and so can be kept far longer."""

    def __init__(self, model: Model) -> None:
        self._inputs = _RecentItems(model)
        self._outputs = _RecentItems(model)

    def keep_input(self, response_id: str, items: list[Json]) -> None:
        self._inputs.put(response_id, items)

    def keep_output(self, response_id: str, items: list[Json]) -> None:
        self._outputs.put(response_id, items)
        for item in items:
            self._outputs.put(item["id"], [item])

    def recall(self, ids: Sequence[str]) -> bytearray:
        """A JSON object with the items that each id stands for. It is to be parsed as a body is."""
        members = bytearray()
        for id_ in ids:
            members += b',"%s":[%s]' % (id_.encode(errors="replace"), self._items(id_))
            if len(members) > MAX_BODY_BYTES:
                raise UsageError(
                    f"The earlier items that it names are over the limit of "
                    f"{MAX_BODY_BYTES // MB} MB. Name fewer."
                )
        return bytearray(b"{%s}" % members[1:])

    def _items(self, id_: str) -> bytes:
        lists = [self._outputs.get(id_)]
        if id_.startswith("resp_"):
            lists.insert(0, self._inputs.get(id_))
        if None in lists:
            raise UsageError(
                f"{id_[:60]!r} was not found: the server keeps only recent responses, and none "
                "from before it started. Send the whole conversation, with store set to false."
            )
        return b",".join(filter(None, lists))
