"""Images in chats: their ids, and the command line, batches and the server."""

import json
import re
from types import SimpleNamespace

import openai
import pytest
from helpers import DATA
from serving import Served
from vision_models import PLAIN, image_part, noise, saved

from k3tui import Chat, Image, Job, Message, Model, Tokenizer, generate
from k3tui.chat.formats import chat_format
from k3tui.chat.images import image_ids
from k3tui.images.preparation import Preparation
from k3tui.request.layers import build_request
from k3tui.request.openai import layer_from_json

CASES = json.loads((DATA / "text/image_cases.json").read_text())["cases"]


def asking(data, **more):
    content = [image_part(data, **more), {"type": "text", "text": "What is this?"}]
    return [{"role": "user", "content": content}]


def laid_out(tokenizer, request):
    pad = tokenizer.control("<|media_pad|>")
    vision = SimpleNamespace(ids=lambda image: [pad] * Preparation().fit(image.size).positions)
    model = SimpleNamespace(vision=vision, need_tokenizer=lambda: tokenizer)
    request = build_request(layer_from_json(request))
    form = chat_format(tokenizer, request.chat, encode_image=lambda image: image_ids(model, image))
    return form.encode_chat(request.prompt).ids


def test_the_ids_are_those_of_moonshots_encoder(real_vocabulary):
    tokenizer = Tokenizer(real_vocabulary)
    for case in CASES:
        assert laid_out(tokenizer, case["request"]) == case["prompt_ids"]


def test_and_spell_the_same_in_any_vocabulary(vision_demo):
    tokenizer = Tokenizer(vision_demo)
    for case in CASES:
        text = tokenizer.decode(laid_out(tokenizer, case["request"]))
        assert re.sub(r"(<\|media_pad\|>)+", r"\1", text) == case["text"]


def test_a_chat_goes_on_without_reading_its_image_again(vision_demo, tmp_path):
    with Model(vision_demo) as model:
        chat, first = Chat(False), Message("user", [Image.open(PLAIN), "What is this?"])
        job = Job(model, [first], chat=chat, max_tokens=3)
        list(generate(job))
        job.save(tmp_path / "s")
        more = Job(model, "And?", chat=chat, state=model.load_state(tmp_path / "s"), max_tokens=2)
        assert not any(getattr(event, "image", 0) for event in generate(more))
        afresh = Job(model, more.token_ids[: len(more.prompt)], images=first.images, max_tokens=2)
        list(generate(afresh))
        assert more.cached_tokens > len(job.prompt) and more.logits_hash == afresh.logits_hash


def test_run_says_the_cost_first_and_can_shrink(vision_demo, cli, result):
    run = vision_demo, "--image", PLAIN, "--prompt", "Once"
    assert "plain.png: 75x45, 6 tokens, about" in cli("run", *run, "--dry-run").out
    assert "75x45 shrunk to 48x28, 2 tokens" in cli("run", *run, "--image-tokens", 2).err
    out = result(*run, "--image-tokens", 2, "--n", 2)
    assert out["images"][0]["tokens"] == out["prompt_ids"].count(3849) == 2
    assert "1 or more" in cli("run", *run, "--image-tokens", 0).err
    assert "Cannot read none.png" in cli("run", *run, "--image", "none.png").err


def test_the_server_and_a_batch_give_what_run_does(vision_demo, result, cli, tmp_path):
    flags = "--chat", "--prompt", "What is this?", "--gen", 6, "--logprobs", 0
    out = result(vision_demo, "--image", PLAIN, *flags)
    files = [PLAIN.read_bytes(), saved(noise())]

    def batch(*order):
        lines = [json.dumps({"messages": asking(files[n]), "max_tokens": 6}) for n in order]
        (tmp_path / "jobs").write_text("\n".join(lines))
        return cli("run", vision_demo, "--batch", "jobs", "--out", "done")

    assert batch(0, 1).status == 0
    done = {r["id"]: r for r in map(json.loads, (tmp_path / "done").read_text().splitlines())}
    assert done[1]["logits_hash"] == out["logits_hash"] != done[2]["logits_hash"]
    assert done[1]["prompt_ids"] == done[2]["prompt_ids"] and "another image" in batch(1, 0).err

    with Served(vision_demo) as served:

        def ask(messages, **more):
            asked = {"max_tokens": 6, "temperature": 0, "logprobs": True, "extra_body": more}
            return served.client.chat.completions.create(model="any", messages=messages, **asked)

        answers = [ask(asking(data)) for data in files]
        assert answers[0].choices[0].message.reasoning_content == out["reasoning_text"]
        assert answers[0].usage.prompt_tokens == len(out["prompt_ids"])
        assert (
            answers[1].usage.prompt_tokens_details.cached_tokens < out["prompt_ids"].index(3849) + 1
        )
        assert (
            ask(asking(files[0]), image_tokens=1).usage.prompt_tokens == len(out["prompt_ids"]) - 5
        )
        address = [{"role": "user", "content": [{"type": "image_url", "image_url": served.url}]}]
        for bad, cause in ((address, "not fetched"), (asking(files[0][:-99]), "damaged")):
            with pytest.raises(openai.BadRequestError, match=cause):
                ask(bad)
