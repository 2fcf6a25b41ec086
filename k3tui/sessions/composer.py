"""Makes a session's turns for one model: new ones, and variants of old ones. It stores nothing."""

import os
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import accumulate

from k3tui.chat.detokenizer import Detokenizer
from k3tui.chat.formats import built_in_format
from k3tui.chat.messages import Message
from k3tui.chat.parser import MARKUP, ReplyParser
from k3tui.errors import UsageError
from k3tui.generation.job import Job
from k3tui.generation.logprobs import Score
from k3tui.images.image import Image
from k3tui.model import Model, new_seed
from k3tui.request.images import (
    Images,
    images_among,
    index_images,
    with_images,
    with_placeholders,
)
from k3tui.request.messages import split_reasoning
from k3tui.request.prompt import (
    History,
    Prompt,
    check_text,
    default_stop_ids,
    encode,
    encode_text,
    format_of,
)
from k3tui.request.request import PromptInput, Request
from k3tui.sequences import common_length
from k3tui.sessions.turns import Setup, StoredToken, Turn
from k3tui.units import parse_integer


class Composer:
    """Translates between paths of turns, from a session's first on, and sequences of ids.

    A path may mix the turns of several models. Its ids are those of its last turn's model.
    """

    def __init__(self, model: Model) -> None:
        self.model = model
        self.vocabulary = model.tokenizer.digest if model.tokenizer else ""
        self.allow_control = False  # whether typed text may spell control tokens

    def is_own(self, turn: Turn) -> bool:
        """Whether this model can use a turn's ids. One vocabulary may have several chat formats."""
        same_format = not turn.setup.chat or turn.fingerprint in ("", self.model.fingerprint)
        return turn.vocabulary == self.vocabulary and same_format

    def dropped(self, path: Sequence[Turn]) -> int:
        """How many of the oldest turns this model went without, when it last had the path."""
        return next((turn.dropped for turn in reversed(path) if self.is_own(turn)), 0)

    # ---- From turns to ids ----

    def ids(self, path: Sequence[Turn]) -> list[int]:
        ids: list[int] = []
        for turn in path:
            if turn.kept is not None:
                del ids[turn.kept :]
            ids += turn.prompt_ids + self._reply_ids(turn)
        return ids

    def prompt(self, path: Sequence[Turn]) -> Prompt:
        """The stored ids of a path, as a Prompt that continues its last reply."""
        ids, last = self.ids(path), path[-1]
        reply_start = len(ids) - len(self._reply_ids(last))
        cache_points = self._cache_points(path, reply_start) if last.setup.chat else []
        return Prompt(ids, reply_start, cache_points=cache_points, images=self.images(path, ids))

    def _cache_points(self, path: Sequence[Turn], reply_start: int) -> list[int]:
        """Where a later prompt is likely to diverge from the last turn of a chat."""
        last = path[-1]
        opening = self._encode([*_system(last.setup), Message("user", "")], last.setup)
        # Other chats with the same setup share the ids before the first message.
        points = list(opening.cache_points[:-1]) if last.parent is None else []
        if not built_in_format(self.model.need_tokenizer()):
            # A template may render this reply in another way once the next turn follows it.
            generation_prompt = len(opening) - max(opening.cache_points, default=0)
            points.append(reply_start - generation_prompt)
        return points

    def images(self, path: Sequence[Turn], ids: Sequence[int]) -> Images:
        """The images of a path that have positions among these ids."""
        images = (image for turn in path[self.dropped(path) :] for image in turn.images)
        return images_among(ids, index_images(self.model, images))

    def token_text(self, id_: int) -> str:
        return self.model.tokenizer.decode([id_]) if self.model.tokenizer else str(id_)

    def _reply_ids(self, turn: Turn) -> list[int]:
        """In a chat they leave out the end token that was drawn: the format writes its own.

        An end of turn that is not among the model's stop ids stays, as stored turns count on it.
        """
        ids = turn.token_ids
        return ids[:-1] if turn.setup.chat and ids and ids[-1] in self.model.stop_ids else ids

    def _history(self, path: Sequence[Turn], setup: Setup) -> History:
        if not path:
            return History()
        ids = self.ids(path)
        messages = _system(setup)
        for turn in path[path[-1].dropped :]:
            messages += [Message("user", turn.prompt), self._reply_message(turn, setup)]
        return History(
            ids,
            reply_start=len(ids) - len(self._reply_ids(path[-1])),
            chat=setup.chat_options,
            messages=messages[:-1],
            images=self.images(path, ids),
            reply=messages[-1],
            computed=len(ids),  # so that every stored id stays
            date=path[-1].setup.date,
        )

    def _reply_message(self, turn: Turn, setup: Setup) -> Message:
        """A reply as history. Another model's reasoning is left out: it would only cost prefill."""
        own = self.is_own(turn) and turn.setup.thinking == setup.thinking
        return Message("assistant", turn.answer, turn.reasoning if own else "")

    def _encode(
        self,
        prompt: PromptInput,
        setup: Setup,
        history: History | None = None,
        images: Sequence[Image] = (),
    ) -> Prompt:
        request = Request(
            prompt, chat=setup.chat_options, allow_control=self.allow_control, images=tuple(images)
        )
        return encode(self.model, request, history, now=setup.date)

    def _reply_text_ids(self, text: str) -> list[int]:
        if self.model.tokenizer:
            return encode_text(self.model, text, 1, self.allow_control)
        return _parse_ids(text)

    def detokenize(self, path: Sequence[Turn], tokens: Iterable[StoredToken]) -> list[StoredToken]:
        """Tokens for the last turn's reply, with the text and channel that their ids give."""
        model, last = self.model, path[-1]
        ids = self.ids([*path[:-1], replace(last, tokens=[])])
        ids = with_placeholders(model, ids, self.images(path, ids))
        form = format_of(model, Request(allow_control=self.allow_control), last.setup.chat_options)
        parser = form.parser(ids) if form else ReplyParser(model.tokenizer)
        hidden = default_stop_ids(model, last.setup.chat_options) if model.tokenizer else ()
        reply = Detokenizer(parser, hidden)
        return [StoredToken(token.id, *reply.push(token.id), token.score) for token in tokens]

    # ---- New turns ----

    def turn(
        self,
        path: Sequence[Turn],
        text: str,
        setup: Setup,
        seed: int | None,
        images: Sequence[Image] = (),
        dropped: int | None = None,
    ) -> Turn:
        """The turn that typing `text` after `path` begins. By default it has the path's seed.

        It keeps the ids up to this model's last turn, so its State is reused, and encodes the text
        of later ones. `dropped` leaves out more of the oldest turns than that one did.
        """
        check_text(len(text))
        if dropped is None:
            dropped = self.dropped(path)
        reused = self._reusable(path, setup, dropped)
        later = path[max(len(reused), dropped) :]
        encode_after = self._encode_chat if setup.chat else self._encode_continuation
        prompt = encode_after(reused, later, text, setup, images)
        setup = replace(setup, date=prompt.date or setup.date)
        if seed is None:
            seed = path[-1].seed if path else new_seed()
        if len(reused) == len(path):
            turn = self._turn_from_ids(path, text, prompt.ids, setup, seed, images)
        else:
            turn = self._turn_from_ids([], text, prompt.ids, setup, seed, images)
            turn = replace(turn, parent=path[-1].id, kept=0)
        return replace(turn, dropped=dropped)

    def _reusable(self, path: Sequence[Turn], setup: Setup, dropped: int) -> Sequence[Turn]:
        """The longest start of a path whose ids a new turn can follow."""
        for count in range(len(path), 0, -1):
            turn = path[count - 1]
            same_setup = replace(turn.setup, date=setup.date) == setup
            if self.is_own(turn) and same_setup and turn.dropped == dropped:
                return path[:count]
        return []

    def _encode_chat(
        self,
        reused: Sequence[Turn],
        later: Sequence[Turn],
        text: str,
        setup: Setup,
        images: Sequence[Image],
    ) -> Prompt:
        messages = [] if reused else _system(setup)
        for turn in later:
            messages += with_images([Message("user", turn.prompt)], turn.images)
            messages.append(self._reply_message(turn, setup))
        messages.append(Message("user", text))
        return self._encode(messages, setup, self._history(reused, setup), images)

    def _encode_continuation(
        self,
        reused: Sequence[Turn],
        later: Sequence[Turn],
        text: str,
        setup: Setup,
        images: Sequence[Image],
    ) -> Prompt:
        history = self._history(reused, setup)
        for turn in later:
            prompt = self._encode(self._typed(turn.prompt), setup, history, turn.images)
            reply = turn.token_ids if self.is_own(turn) else self._reply_text_ids(turn.answer)
            history = History(prompt.ids + reply, images=prompt.images)
        return self._encode(self._typed(text), setup, history, images)

    def _typed(self, text: str) -> PromptInput:
        return text if self.model.tokenizer else _parse_ids(text)

    def _turn_from_ids(
        self,
        path: Sequence[Turn],
        text: str,
        ids: list[int],
        setup: Setup,
        seed: int,
        images: Sequence[Image],
    ) -> Turn:
        """The turn after `path` whose whole prompt is `ids`."""
        before = self.ids(path)
        kept = common_length(before, ids)
        return Turn(
            parent=path[-1].id if path else None,
            prompt=text,
            prompt_ids=ids[kept:],
            setup=setup,
            vocabulary=self.vocabulary,
            seed=seed,
            kept=kept if kept < len(before) else None,
            images=images,
            fingerprint=self.model.fingerprint,
        )

    def import_job(self, job: Job) -> list[Turn]:
        """The turns that have a job's exact ids, and whatever it has generated so far."""
        prompt, messages = job.prompt, job.prompt.messages
        has_system = bool(messages) and messages[0].speaker == "system"
        setup = Setup.from_chat(prompt.chat, messages[0].text if has_system else "")
        setup = replace(setup, date=prompt.date)
        turns: list[Turn] = []

        def add(text: str, ids: list[int], reply_start: int, finish: str) -> None:
            added = ids[common_length(self.ids(turns), ids) : reply_start]
            images = list(images_among(added, prompt.images).values())
            seed = job.sampling.seed or 0
            turn = self._turn_from_ids(turns, text, ids[:reply_start], setup, seed, images)
            tokens = self.detokenize([*turns, turn], _without_text(ids[reply_start:]))
            turns.append(replace(turn, tokens=tokens, finish=finish))

        unanswered = int(has_system)  # the index of the first message that is in no turn yet
        for index, message in enumerate(messages):
            if prompt.format and message.role == "assistant":
                if not prompt.format.thinking:
                    message = replace(message, reasoning="")
                elif not built_in_format(prompt.format.tokenizer):  # it got the content as it came
                    message = split_reasoning(message)
                so_far = self._encode([*messages[:index], message], setup)
                add(_as_typed(messages[unanswered:index]), so_far.ids, so_far.reply_start, "stop")
                unanswered = index + 1
        if messages:
            text = _as_typed(messages[unanswered:])
        else:
            text = self._plain_text(job.token_ids[: prompt.reply_start])
        add(text, job.ids, prompt.reply_start, "")
        turns[-1].samplings = [(len(prompt) - prompt.reply_start, job.sampling)]
        return turns

    def _plain_text(self, ids: list[int]) -> str:
        text = Detokenizer(ReplyParser(self.model.tokenizer), self.model.stop_ids)
        for id_ in ids:
            text.push(id_)
        return text.answer

    # ---- Variants of a turn ----

    def branch_at_token(self, path: Sequence[Turn], place: int, id_: int) -> Turn:
        """The last turn up to a token of its reply, with one of that token's alternatives."""
        turn = path[-1]
        score = turn.tokens[place].score
        assert score
        chosen = Score(id_, dict(score.alternatives)[id_], score.alternatives)
        turn = turn.cut(place)
        tokens = self.detokenize(path, [*turn.tokens, StoredToken(id_, *MARKUP, chosen)])
        stop_ids = default_stop_ids(self.model, turn.setup.chat_options)
        return replace(turn, tokens=tokens, finish="stop" if id_ in stop_ids else "")

    def edit_reply(self, path: Sequence[Turn], text: str) -> Turn:
        """The last turn with this text as its answer, or as its reasoning if it has no answer.

        Tokens before the first change stay as they were drawn, so a State among them is reused.
        """
        check_text(len(text))
        turn = path[-1]
        tokens = self.detokenize(path, turn.tokens)
        channel = "answer" if turn.answer else "reasoning"
        places = [place for place, token in enumerate(tokens) if token.channel == channel]
        old = "".join(tokens[place].text for place in places)
        same = len(os.path.commonprefix([old, text]))  # noqa: RUF071
        ends = list(accumulate((len(tokens[place].text) for place in places), initial=0))
        count = bisect_right(ends, same) - 1
        if count and ends[count] < len(text):
            count -= 1  # the last unchanged token may merge with what is typed after it
        while count and self._splits_a_character([tokens[place].id for place in places[:count]]):
            count -= 1
        kept = places[count - 1] + 1 if count else places[0]
        ids = turn.token_ids[:kept] + self._reply_text_ids(text[ends[count] :])
        kept = common_length(ids, turn.token_ids)
        tokens = self.detokenize(path, [*tokens[:kept], *_without_text(ids[kept:])])
        return replace(turn.cut(kept), tokens=tokens)

    def _splits_a_character(self, ids: list[int]) -> bool:
        tokenizer = self.model.tokenizer
        return tokenizer is not None and tokenizer.decode(ids[-4:]).endswith("\ufffd")

    def reencode(self, path: Sequence[Turn], setup: Setup) -> list[Turn]:
        """Turns with the same text, under another setup."""
        turns: list[Turn] = []
        for old in path:
            turns.append(self.reencode_turn(turns, old, setup, old.dropped))
        return turns

    def reencode_turn(
        self, before: Sequence[Turn], old: Turn, setup: Setup, dropped: int | None
    ) -> Turn:
        """A turn with the same prompt and reply as `old`, in this model's ids, after `before`."""
        new = self.turn(before, old.prompt, setup, old.seed, old.images, dropped)
        tokens = self._reencode_reply(old, [*before, new]) if old.tokens else []
        return replace(
            new,
            tokens=tokens,
            finish=old.finish,
            samplings=old.samplings if tokens == old.tokens else old.samplings[:1],
            attached=old.attached,
            usage=old.usage,
        )

    def _reencode_reply(self, old: Turn, path: Sequence[Turn]) -> list[StoredToken]:
        setup, own = path[-1].setup, self.is_own(old)
        if own and (old.setup.thinking == "off") == (setup.thinking == "off"):
            return list(old.tokens)
        form = format_of(self.model, Request(), setup.chat_options)
        if form:
            reply = Message("assistant", old.answer, old.reasoning if form.thinking else "")
            prompt = self._encode([Message("user", old.prompt), reply], setup)
            return self.detokenize(path, _without_text(prompt.ids[prompt.reply_start :]))
        if own:
            return [token for token in old.tokens if token.channel == "answer"]
        return self.detokenize(path, _without_text(self._reply_text_ids(old.answer)))


def _system(setup: Setup) -> list[Message]:
    return [Message("system", setup.system)] if setup.system else []


def _parse_ids(text: str) -> list[int]:
    try:
        return [parse_integer(word) for word in text.replace(",", " ").split()]
    except UsageError as error:
        raise UsageError(f"This model has no tokenizer, so type token ids. {error}") from None


def _as_typed(messages: Sequence[Message]) -> str:
    """The messages between two replies, as the text of one prompt."""
    if all(message.role == "user" for message in messages):
        return "\n\n".join(message.text for message in messages)
    return "\n\n".join(f"{message.role}: {message.text}" for message in messages)


def _without_text(ids: Iterable[int]) -> list[StoredToken]:
    return [StoredToken(id_, *MARKUP) for id_ in ids]
