"""Takes a prompt from Enter to the queue: refuses what cannot fit, and asks about what is slow."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, TypeVar

from k3tui.errors import K3Error
from k3tui.screens.dialogs import ConfirmDialog, ErrorDialog, ask
from k3tui.screens.price import agree_price, has_price
from k3tui.sessions.context import ContextFullError
from k3tui.sessions.conversation import Conversation
from k3tui.sessions.costs import PrefillCost, queued_cost, worst_case
from k3tui.sessions.replies import LONG_SECONDS
from k3tui.sessions.turns import Queued
from k3tui.units import plural

if TYPE_CHECKING:
    from k3tui.screens.main import MainScreen

_SHORT_TEXT = 2000  # characters, which are encoded with no pause that anyone would see

T = TypeVar("T")
Costing = Callable[[Conversation], PrefillCost]


class Sender:
    """Checks the main screen's prompts one at a time, in the order in which they were sent."""

    def __init__(self, screen: "MainScreen") -> None:
        self._screen = screen
        self._controller = screen.controller
        self._lock = asyncio.Lock()
        self._unchecked: set[int] = set()  # the prompts that were queued before their model opened
        self.held: list[str] = []  # have left the prompt box, and are not queued yet
        self.reading = False  # whether a prompt is being read and encoded in a thread

    def send(self, text: str) -> None:
        """Queues a prompt and starts it, or else puts it back into the prompt box."""
        self.held.append(text)
        self._screen.run_worker(self._send(text), group="send")

    def cancel(self) -> None:
        """Puts the prompts that are still being read back into the prompt box."""
        if self.held:
            self._screen.workers.cancel_group(self._screen, "send")
            self._give_back("\n".join(self.held))
            self.held.clear()

    async def settled(self) -> None:
        """Waits until all that was sent so far is queued or refused."""
        async with self._lock:
            pass

    async def _send(self, text: str) -> None:
        screen = self._screen
        async with self._lock:
            try:
                queued = await self._enqueue(text)
            except K3Error as error:
                queued = False
                screen.app.push_screen(ErrorDialog(error))
            self.held.remove(text)
            if not queued:
                self._give_back(text)
            screen.save_draft()
            screen.switcher.resume()
            screen.redraw(to_end=True)

    async def _enqueue(self, text: str) -> bool:
        controller, switcher = self._controller, self._screen.switcher
        session = controller.session
        if not text and (session.pending or not session.path):
            return False
        prompt = await self.compute(partial(controller.read_prompt, text), slow=is_slow(text))
        wanted = controller.wanted_model()
        if not (switcher.loading or wanted):
            if not await self.approve(prompt):
                return False
            controller.enqueue(prompt)
            return True
        if wanted and not switcher.loading and not await switcher.make_way(wanted):
            return False
        controller.enqueue(prompt)  # now, so that it is sent even if the window closes meanwhile
        self._unchecked.add(session.queue[-1].id)
        if wanted and not switcher.loading:
            switcher.load(wanted)
        return True

    async def review_unchecked(self) -> None:
        """Once a model has opened, checks the shown session's prompts that were waiting for it."""
        controller = self._controller
        session = controller.session
        waiting = [prompt for prompt in session.queue if prompt.id in self._unchecked]
        self._unchecked.clear()
        if not waiting or controller.wanted_model():
            return
        async with self._lock:
            with controller.holding_queue():
                for prompt in waiting:
                    try:
                        approved = await self.approve(prompt, cost_seen=False)
                    except K3Error as error:
                        approved = False
                        self._screen.app.push_screen(ErrorDialog(error))
                    if not approved and prompt in session.queue:
                        self._give_back(prompt.text)
                        self._screen.save_draft()
                        session.unqueue(prompt)

    async def replace(self, prompt: Queued, text: str) -> None:
        """Gives a queued or refused prompt another text, if that fits. It keeps its place."""
        read = partial(self._controller.read_prompt, text, prompt)
        edited = await self.compute(read, slow=is_slow(text))
        if self._controller.wanted_model() or await self.approve(edited):
            self._controller.enqueue(edited)

    def _give_back(self, text: str) -> None:
        box = self._screen.prompt
        box.set_value("\n".join(filter(None, [text, box.value])))

    async def compute(self, function: Callable[[], T], *, slow: bool) -> T:
        """Calls a function that reads or encodes a prompt: in a thread, if it is `slow`."""
        if not slow:
            return function()
        self.reading = True
        try:
            return await asyncio.to_thread(function)
        finally:
            self.reading = False

    # ---- Asking first ----

    async def approve(self, prompt: Queued, *, cost_seen: bool = True) -> bool:
        """Whether a prompt may take its place in the queue. One that cannot fit is an error."""
        session = self._controller.session
        ahead = [each for each in session.queue if not prompt.id or each.id < prompt.id]
        costing = partial(queued_cost, prompt=prompt, ahead=ahead)
        cost = await self.fit(costing, slow=is_slow(prompt.text))
        if not cost:
            return False
        if ahead or session.pending_replies:
            return True
        question = None
        if not cost_seen and cost.seconds > LONG_SECONDS:
            question = ConfirmDialog("A long prefill", f"Sending that costs {cost}.", "Send")
        return await self.agree(cost, question)

    async def fit(self, costing: Costing, *, slow: bool = False) -> PrefillCost | None:
        """What a change costs. At a full context, None unless the user lets the oldest turns go."""
        conversation = self._controller.conversation
        try:
            return await self.compute(partial(costing, conversation), slow=slow)
        except ContextFullError as error:
            full = str(error)
        cost = await self.compute(partial(costing, conversation.dropping_oldest()), slow=True)
        turns = "the oldest turns"
        if cost.dropped > conversation.composer.dropped(conversation.session.path):
            turns = f"the first {plural(cost.dropped, 'turn')}: {cost}"
        message = (
            f"{full}\n\nThe model can go on without {turns}. They stay in the transcript, and "
            "more are left out whenever this session is full again."
        )
        if not await ask(self._screen.app, ConfirmDialog("A full context", message, "Go on")):
            return None
        self._controller.change_session_settings(drop_oldest=True)
        return cost

    async def agree(
        self, cost: PrefillCost, question: ConfirmDialog | None, samples: int | None = None
    ) -> bool:
        """Asks about a reply that may be very long, or else any `question` about its prefill."""
        app, conversation = self._screen.app, self._controller.conversation
        worst = worst_case(conversation, cost, samples)
        if has_price(conversation.session, worst):
            return await agree_price(app, conversation.session, worst)
        return not question or bool(await ask(app, question))


def is_slow(text: str) -> bool:
    """Whether a prompt is long, or may attach something that is."""
    return len(text) > _SHORT_TEXT or "@" in text
