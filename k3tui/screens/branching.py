"""Retrying, editing and comparing turns. Each makes or chooses a branch, and keeps the others."""

from functools import partial
from typing import TYPE_CHECKING

from k3tui.catalog.names import short_name
from k3tui.chat.attachments import attach
from k3tui.errors import UsageError
from k3tui.screens.alternatives import AlternativeScreen
from k3tui.screens.dialogs import ConfirmDialog, ask
from k3tui.screens.sending import is_slow
from k3tui.screens.turns import EditScreen
from k3tui.screens.variants import VARIANTS, VariantScreen
from k3tui.sessions.costs import branch_cost, edit_cost, message_cost
from k3tui.sessions.mentions import attached
from k3tui.sessions.turns import Turn

if TYPE_CHECKING:
    from k3tui.screens.main import MainScreen


class Brancher:
    """The main screen's dealings with the branches of the session that is shown."""

    def __init__(self, screen: "MainScreen") -> None:
        self._screen = screen
        self._controller = screen.controller

    async def retry(self, turn: Turn, samples: int | None = None) -> bool:
        """Generates a turn's reply again. Returns False if the user declines its cost."""
        await self._screen.require_model()
        cost = await self._screen.sender.fit(partial(branch_cost, turn=turn))
        if not cost:
            return False
        controller = self._controller
        question = None
        if cost.new > 1 and turn.model not in ("", controller.model_name):
            name = short_name(controller.model_name)
            message = f"{name} must first read the conversation: {cost}."
            question = ConfirmDialog(f"Retry with {name}", message, "Retry")
        elif cost.new > 1:
            message = f"No State is saved at the end of that prompt, so it costs {cost}."
            question = ConfirmDialog("A recompute", message, "Retry")
        if not await self._screen.sender.agree(cost, question, samples):
            return False
        controller.conversation.retry(turn)
        self._screen.generate(samples)
        return True

    async def retry_with(self, turn: Turn, name: str = "") -> None:
        await self._screen.switcher.switch(name, "Retry with", partial(self.retry, turn))

    async def edit_prompt(self, turn: Turn) -> None:
        await self._screen.require_model()
        cost = partial(self._screen.cost_of, instead_of=turn)
        text = await ask(
            self._screen.app, EditScreen("Edit: this starts a new branch", turn.typed, cost)
        )
        if text:
            sender = self._screen.sender
            self._screen.prompt.sent_prompts.append(text)
            files = await sender.compute(partial(attached, text, turn.files), slow=is_slow(text))
            conversation = self._controller.conversation
            images, setup = conversation.images_in(text, turn), conversation.setup_like(turn)
            whole = attach(text, [files])
            costing = partial(message_cost, text=whole, setup=setup, instead_of=turn, images=images)
            prefill = await sender.fit(costing, slow=is_slow(whole))
            if prefill and await sender.agree(prefill, None):
                self._controller.conversation.say(text, setup, turn.seed, turn, files, images)
                self._screen.generate()

    async def edit_reply(self, turn: Turn) -> None:
        await self._screen.require_model()
        conversation = self._controller.conversation
        reply = turn.answer or turn.reasoning
        if not reply:
            raise UsageError("That reply has no text yet. Press Enter to begin it.")
        heading = "Edit the reply: it goes on from your text, as a new branch"
        cost = partial(edit_cost, conversation, turn)
        text = await ask(self._screen.app, EditScreen(heading, reply, cost))
        if text and await self._screen.sender.fit(partial(edit_cost, turn=turn, text=text)):
            self._controller.conversation.edit_reply(turn, text)
            self._screen.generate()

    async def branch_after(self, turn: Turn) -> None:
        self._controller.session.go_to(turn.id)

    async def branch_at_token(self, turn: Turn) -> None:
        """Lets the user replace one token of a reply, and generates the rest from there."""
        if self._controller.wanted_model():
            await self._screen.require_model()
        conversation = self._controller.conversation
        if not turn.tokens:
            raise UsageError("That reply has no token yet. Press Enter to begin it.")
        if not conversation.composer.is_own(turn):
            raise UsageError("That reply has another model's tokens. Choose that model with F6.")
        chosen = await ask(self._screen.app, AlternativeScreen(conversation, turn))
        if chosen:
            self._screen.require_idle()
            conversation.branch_at_token(turn, *chosen)
            if conversation.session.path[-1].finish != "stop":
                self._screen.generate()

    async def compare_branches(self, turn: Turn) -> None:
        """Compares a turn with its later siblings, and with earlier ones if there is room."""
        if len(turn.siblings) < 2:
            raise UsageError("That turn has no other branch. Ctrl+X generates four.")
        end = turn.siblings.index(turn.id) + VARIANTS
        ids = turn.siblings[:end][-VARIANTS:]
        await self.compare([self._controller.session.turn(id_) for id_ in ids])

    async def compare(self, turns: list[Turn]) -> None:
        """Shows turns side by side. If the user chooses one, follows it and stops the others."""
        controller = self._controller
        shown = controller.shown
        with controller.holding_queue():  # queued prompts are to follow the chosen turn
            chosen = await ask(self._screen.app, VariantScreen(shown, turns))
            if chosen:
                shown.session.follow(chosen.id)
                for reply in shown.replies:
                    if reply.turn is not chosen:
                        controller.runner.cancel_reply(reply)
        self._screen.start_pending()
