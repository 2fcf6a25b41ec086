"""A session as text, Markdown or JSON."""

import base64
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

from k3tui.files import replacing
from k3tui.json_files import json_parts
from k3tui.sessions.session import Session
from k3tui.sessions.turns import StoredToken, Turn

FORMATS = {"text": ".txt", "markdown": ".md", "json": ".json"}
_TURN_KEYS = (
    "id",
    "parent",
    "prompt",
    "attached",
    "kept",
    "dropped",
    "prompt_ids",
    "reasoning",
    "answer",
    "seed",
    "finish",
)


def format_for(path: str) -> str:
    return next((name for name, suffix in FORMATS.items() if path.lower().endswith(suffix)), "text")


def export(session: Session, form: str) -> Iterable[str]:
    """The export, in pieces. Text and Markdown have the shown branch, and JSON has them all."""
    return _json(session) if form == "json" else [_text(session, form)]


def export_to(path: Path, session: Session, form: str) -> None:
    with replacing(path) as partial, partial.open("w", encoding="utf-8", newline="") as file:
        file.writelines(export(session, form))


def _text(session: Session, form: str) -> str:
    path, markdown = session.path, form == "markdown"
    if not any(turn.setup.chat for turn in path):
        text = "".join(turn.shown_prompt + turn.answer for turn in path)
        if not markdown:
            return f"{text}\n"
        bylines = "".join(f"\n*{turn.byline}*\n" for turn in path if turn.byline)
        return f"# {session.title}\n\n{text}\n{bylines}"
    parts = [("System", path[0].setup.system)]
    for turn in path:
        byline = turn.byline and (f"*{turn.byline}*" if markdown else f"[{turn.byline}]")
        parts += [
            ("User", turn.shown_prompt),
            ("Reasoning", turn.reasoning),
            ("Assistant", "\n\n".join(filter(None, [turn.answer, byline]))),
        ]
    if markdown:
        return f"# {session.title}\n" + "".join(f"\n## {who}\n\n{t}\n" for who, t in parts if t)
    return "\n".join(f"{who}:\n{text}\n" for who, text in parts if text)


def _json(session: Session) -> Iterator[str]:
    described = {
        "format": "k3tui session",
        "version": 1,
        "title": session.title,
        "model": session.model,
        "fingerprint": session.fingerprint,
        "draft": session.draft,
        "queued": [queued.text for queued in session.queue],
        "refused": [{"text": each.text, "reason": each.refusal} for each in session.refused],
        "settings": session.settings,
        "path": [turn.id for turn in session.path],
        "turns": map(_turn, session.all_turns()),
    }
    yield from json_parts(described, allow_nan=True)
    yield "\n"


def _turn(turn: Turn) -> dict[str, Any]:
    described = {key: getattr(turn, key) for key in _TURN_KEYS} | turn.setup.as_json()
    drawn = [{"from_token": place, **asdict(sampling)} for place, sampling in turn.samplings]
    described |= {"sampling": drawn[0] if drawn else None, "sampling_changes": drawn[1:]}
    described["model"] = turn.model or None
    described["usage"] = [
        {"model": part.model, "tokens": part.tokens, "seconds_per_token": part.seconds_per_token}
        for part in turn.usage
    ]
    if turn.images:
        described["images"] = [
            {
                "name": image.name,
                "max_tokens": image.max_tokens,
                "base64": base64.b64encode(image.data).decode(),
            }
            for image in turn.images
        ]
    return described | {"tokens": map(_token, turn.tokens)}


def _token(token: StoredToken) -> dict[str, Any]:
    described = {"id": token.id, "text": token.text, "channel": token.channel}
    if token.score:
        described |= {"logprob": token.score.logprob, "alternatives": token.score.alternatives}
    return described
