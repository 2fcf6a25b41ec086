"""A session together with a model: the edits that need a tokenizer, and the jobs for replies."""

from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from functools import partial

from k3tui.catalog.names import short_name
from k3tui.chat.attachments import attach
from k3tui.config import Settings, is_tuned
from k3tui.errors import ModelError, UsageError
from k3tui.generation.job import Job
from k3tui.images.image import Image
from k3tui.model import Model, Sameness, new_seed
from k3tui.request.prompt import default_stop_ids, resolve_chat, restore_prompt
from k3tui.request.request import Request
from k3tui.scheduler.state_cache import StateCache
from k3tui.sessions.composer import Composer
from k3tui.sessions.context import fit_turn
from k3tui.sessions.mentions import attached_images
from k3tui.sessions.session import Session
from k3tui.sessions.turns import Setup, Turn

ALTERNATIVES = 5  # that are stored with each token


def current_setup(session: Session, settings: Settings, model: Model | None) -> Setup:
    """The setup of a session's next turn: that of its last, or else what its settings ask for."""
    if session.path:
        return session.path[-1].setup
    # A model that is tuned to chat may answer plain text with nothing.
    chat = settings.mode == "chat" if settings.mode else model is not None and is_tuned(model)
    if not chat:
        return Setup()
    return Setup(True, settings.system, resolve_thinking(settings.thinking, model))


def resolve_thinking(setting: str, model: Model | None) -> str | None:
    """The `thinking` of a Setup, for the setting of that name."""
    if setting != "default":
        return setting
    return Setup.from_chat(resolve_chat(model, None), "").thinking


class Conversation:
    """Adds turns to a session, and requests their replies. A SessionRunner computes those."""

    def __init__(self, session: Session, model: Model, state_cap: int) -> None:
        self.session = session
        self.model = model
        self.composer = Composer(model)
        self.cache = StateCache(model, state_cap if session.folder else 0, session.folder)
        self.use_defaults(Settings())

    def use_defaults(self, defaults: Settings) -> None:
        """Takes the session's own settings, and these for any that it does not have yet."""
        self.settings = defaults.of_session(self.session.settings)
        self.composer.allow_control = self.settings.get("allow_control")

    @property
    def setup(self) -> Setup:
        """The setup of the next turn."""
        path = self.session.path
        if path:
            return self.setup_like(path[-1])
        return current_setup(self.session, self.settings, self.model)

    def setup_like(self, turn: Turn) -> Setup:
        """A turn's setup. If it had another model's default thinking, it gets this model's."""
        if self.composer.is_own(turn) or self.session.settings.get("thinking") != "default":
            return turn.setup
        thinking = resolve_thinking("default", self.model)
        return replace(turn.setup, thinking=thinking) if turn.setup.chat else turn.setup

    def path_before(self, turn: Turn | None) -> list[Turn]:
        """The turns before this one, or the whole path if it is not among them."""
        path = self.session.path
        return path[: path.index(turn)] if turn in path else path

    # ---- Encoding turns that fit. Nothing is stored, and what cannot fit is a ContextError ----

    def compose(
        self,
        text: str,
        setup: Setup,
        seed: int | None = None,
        instead_of: Turn | None = None,
        images: Sequence[Image] = (),
    ) -> Turn:
        """A new turn for the end of the path, or to stand beside an earlier one."""
        path = self.path_before(instead_of)
        compose = partial(self.composer.turn, path, text, setup, seed, images)
        return fit_turn(self.composer, path, text, compose, drop_oldest=self.settings.drop_oldest)

    def continuable(self, turn: Turn, place: int | None = None) -> Turn:
        """A turn of the path, or its reply up to `place`, as this model can go on with it.

        It is encoded again only if it is another model's, or if the context is full.
        """
        composer, path = self.composer, self.path_before(turn)
        start = turn if place is None else turn.cut(place)

        def compose(dropped: int | None) -> Turn:
            if composer.is_own(turn) and (dropped is None or dropped <= turn.dropped):
                return start
            return composer.reencode_turn(path, start, self.setup_like(turn), dropped)

        text = start.prompt + start.reasoning + start.answer
        return fit_turn(composer, path, text, compose, drop_oldest=self.settings.drop_oldest)

    def edited(self, turn: Turn, text: str) -> Turn:
        """A turn of the path with `text` as its reply so far."""
        own = turn if self.composer.is_own(turn) else self.continuable(turn)
        return self.composer.edit_reply([*self.path_before(turn), own], text)

    def dropping_oldest(self) -> "Conversation":
        """A copy that leaves out the oldest turns at a full context, to see what that gives."""
        other = copy(self)
        other.settings = replace(self.settings, drop_oldest=True)
        return other

    # ---- Adding turns. What they replace stays, as a branch ----

    def say(
        self,
        text: str,
        setup: Setup,
        seed: int | None = None,
        instead_of: Turn | None = None,
        files: str = "",
        images: Sequence[Image] = (),
    ) -> None:
        """Adds a turn at the end, or as a new branch beside an earlier one."""
        prompt = attach(text, [files])
        turn = self.compose(prompt, setup, seed, instead_of, images)
        self._add(replace(turn, attached=len(prompt) - len(text)))

    def images_in(self, text: str, instead_of: Turn | None = None) -> list[Image]:
        return attached_images(text, self.settings.image_tokens, instead_of)

    def retry(self, turn: Turn, seed: int | None = None) -> None:
        self._add(replace(self.continuable(turn, 0), seed=new_seed() if seed is None else seed))

    def branch_at_token(self, turn: Turn, place: int, id_: int) -> None:
        self._add(self.composer.branch_at_token([*self.path_before(turn), turn], place, id_))

    def edit_reply(self, turn: Turn, text: str) -> None:
        self._add(self.edited(turn, text))

    def reencode(self, setup: Setup) -> None:
        self._add(*self.composer.reencode(self.session.path, setup))

    def import_job(self, job: Job) -> None:
        """Adds turns that have the job's ids so far."""
        self._add(*self.composer.import_job(job))

    def _add(self, *turns: Turn) -> None:
        self._record_model()
        self.session.add(*turns)

    def _record_model(self) -> None:
        self.session.use_model(self.model.name, self.model.fingerprint, self.model.identity())

    # ---- Requesting replies ----

    def request_reply(self, request: Request | None = None, samples: int | None = None) -> None:
        """Makes the head's reply, or more of it, pending. Other samples become branches.

        The prompt, the chat and the seed are the turn's. The rest is by default the settings'.
        """
        session, model = self.session, self.model
        last = self.continuable(session.path[-1])
        with session.transaction():
            self._record_model()
            session.keep_settings(self.settings.for_session())
            # Children must keep the reply that they followed.
            if last is not session.path[-1] or session.head_has_children:
                self._add(last)
            session.check_ids(model.config.vocabulary)
            head = session.path[-1]
            chat = head.setup.chat_options
            request = request or self.settings.build_request(model, chat)
            if request.stop_ids is None:
                request = replace(request, stop_ids=default_stop_ids(model, chat))
            begun = head.tokens or head.samplings
            first, *others = replace(
                request.seeded(head.seed),
                n=1 if begun else samples or request.n,
                max_tokens=_add_to_limit(request.max_tokens, len(head.tokens)),
                chat=chat,
            ).samples()
            session.request_reply(head, first)
            for other in others:
                self._add(replace(head.cut(0), seed=other.sampling.seed or 0))
                session.request_reply(session.path[-1], other)
            session.go_to(head.id)

    def request_queued(self) -> None:
        """Turns the first prompt of the queue into a turn with a pending reply.

        One that this model cannot take is kept as refused, so that those behind it still run.
        """
        session = self.session
        queued = session.queue[0]
        try:
            with session.transaction():
                if queued.text:
                    seed = self.settings.seed
                    self.say(queued.text, self.setup, seed, None, queued.attached, queued.images)
                if session.path and session.path[-1].can_continue:
                    self.request_reply()
                session.unqueue(queued)
        except (UsageError, ModelError) as error:
            session.refuse(queued, str(error))

    def job_for(self, turn: Turn) -> Job:
        """The job that generates the rest of a pending reply."""
        session, model = self.session, self.model
        if session.compare_weights(model) is not Sameness.SAME:
            other = short_name(session.model)
            raise UsageError(
                f"The reply in “{session.title}” was begun by another model, {other}. "
                "Open that one with F6, or press Enter there to go on with this one."
            )
        pending = session.pending_replies[turn]
        request = replace(pending, max_tokens=_add_to_limit(pending.max_tokens, -len(turn.tokens)))
        prompt = restore_prompt(model, request, self.composer.prompt(session.path_to(turn.id)))
        return Job.from_request(model, request, prompt, alternatives=ALTERNATIVES, cache=self.cache)


def _add_to_limit(max_tokens: int | None, tokens: int) -> int | None:
    return None if max_tokens is None else max(max_tokens + tokens, 0)
