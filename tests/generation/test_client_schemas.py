"""Schemas as pydantic and zod write them are enforced, as a format and in every kind of call."""

import json
import re
import string
from base64 import b64decode, urlsafe_b64decode
from datetime import timedelta
from uuid import UUID

import jsonschema
import numpy as np
import pydantic
import pytest
from chat_formats import VOCABULARIES, small_model
from helpers import DATA

from k3tui import Chat, Job, Message
from k3tui.chat.string_formats import FORMAT_PATTERNS
from k3tui.errors import UsageError

SCHEMAS = json.loads((DATA / "text/client_schemas.json").read_text())


@pytest.fixture(scope="module", params=["k3", "ling", "tags"])
def model(request, tmp_path_factory):
    folder = VOCABULARIES[request.param](tmp_path_factory.mktemp("vocabulary"))
    with small_model(folder, folder / "model") as opened:
        yield opened


def as_format(schema, **strict):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema} | strict}}


def as_call(schema, **strict):
    tool = {"type": "function", "function": {"name": "f", "parameters": schema} | strict}
    return {"tools": [tool], "tool_choice": "required", "parallel_tool_calls": False}


ENDING = "\n</parameter>"


def random_value(model, seed, **options):
    """What a model writes that draws characters at random, and likes those that close a value."""
    job = Job(model, [Message("user", "Go")], chat=Chat(False, None), max_tokens=2000, **options)
    tokenizer = model.tokenizer
    liking = np.zeros(model.config.vocabulary, np.float32)
    liking[[tokenizer.encode(character)[0] for character in string.printable]] = 30
    liking[[*(tokenizer.encode(c)[0] for c in '"]}\n'), *tokenizer.controls.values()]] = 33
    dice = np.random.default_rng(seed)
    while job.unfinished:
        logits = liking + dice.gumbel(size=len(liking)).astype(np.float32)
        written = tokenizer.decode(job.generated_ids[-len(ENDING) :])
        for length in range(1, len(ENDING)):  # no chance would spell that tag
            if written.endswith(ENDING[:length]):
                logits[tokenizer.encode(ENDING[length])] += 30
        job.slot.output.advance(logits)
    assert job.finish_reason != "length", tokenizer.decode(job.generated_ids)
    return json.loads(job.tool_calls[0].arguments if job.tool_calls else job.text)


def test_a_forced_call_fits_the_schema_as_it_was_sent(model):
    for seed, schema in enumerate(SCHEMAS.values()):
        jsonschema.validate(random_value(model, seed, **as_call(schema)), schema)


@pytest.mark.parametrize("model", ["k3"], indirect=True)
@pytest.mark.parametrize("asked", [as_format, as_call])
def test_with_strict_only_a_format_that_would_be_passed_over_is_refused(model, asked):
    for seed, (name, schema) in enumerate(SCHEMAS.items()):
        if name == "pydantic path":
            with pytest.raises(UsageError, match="Unknown format: path"):
                random_value(model, seed, **asked(schema, strict=True))
        else:
            jsonschema.validate(random_value(model, seed, **asked(schema, strict=True)), schema)


@pytest.mark.parametrize(
    ("name", "parse", "fits", "misfit"),
    [
        (
            "uuid4",
            lambda text: UUID(text).version == 4,
            "5f0c3a1e-9b7d-4c2a-8e6f-0a1b2c3d4e5f",
            str(UUID(int=1)),
        ),
        ("base64", lambda text: b64decode(text, validate=True), "aGk+Lw==", "aGk"),
        ("base64url", urlsafe_b64decode, "aGk-_w==", "aGk+Lw=="),
        ("duration", pydantic.TypeAdapter(timedelta).validate_python, "P2DT3H4M", "PT"),
        ("ipvanyaddress", pydantic.IPvAnyAddress, "fe80::1", "1::2::3"),
        ("ipv4", pydantic.IPvAnyAddress, "192.0.2.255", "192.0.2.256"),
    ],
)
def test_a_format_s_pattern_takes_what_its_parser_does(name, parse, fits, misfit):
    assert parse(fits) and re.fullmatch(FORMAT_PATTERNS[name], fits)
    assert not re.fullmatch(FORMAT_PATTERNS[name], misfit)
