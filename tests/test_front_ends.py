"""One request becomes the same Request, and the same ids, through every front end."""

import json
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import httpx2
import pytest
from driving import drive, send
from helpers import DEMO, copy_model, wait_until

from k3tui import Chat, Job, Message, Model, Sampling, Scheduler, generate
from k3tui.app import K3App
from k3tui.config import load_settings
from k3tui.screens.controller import Controller

PROMPT, SYSTEM, TOKENS, STOP = "The king and the queen", "Tell a tale.", 16, "dragon"
MODEL_DEFAULTS = {
    "temperature": 0.7,
    "top_p": 0.8,
    "top_k": 20,
    "min_p": 0.02,
    "repetition_penalty": 1.5,
}
IN_FULL = {
    "temperature": 1.2,
    "top_p": 0.9,
    "top_k": 50,
    "min_p": 0.01,
    "repetition_penalty": 1.1,
    "presence_penalty": 0.3,
    "frequency_penalty": 0.2,
    "seed": 7,
}


class Seen(NamedTuple):
    request: dict
    prompt_ids: list
    generated_ids: list


class FrontEnds:
    """Each `by_` method sends the prompt, as text or in a chat, with the given sampling."""

    def __init__(self, folder, home, cli, submitted, chat):
        self.folder, self.home, self.cli, self.submitted = folder, home, cli, submitted
        self.chat = chat
        self.messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": PROMPT}]

    def seen(self, front_end, sampling):
        self.submitted.clear()
        getattr(self, f"by_{front_end}")(sampling)
        (job,) = self.submitted
        request = dict(vars(job.request))
        # On purpose: the server scores a prompt only with `echo`. Nobody asks for logprobs here.
        assert request.pop("score_prompt") == (front_end != "http")
        # On purpose: the app also scores each token for display, which is no part of the Request.
        return Seen(request, job.prompt_ids, job.generated_ids)

    def body(self, sampling):
        prompt = {"messages": self.messages} if self.chat else {"prompt": PROMPT}
        return prompt | {"max_tokens": TOKENS, "stop": STOP} | sampling

    def by_flags(self, sampling):
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in sampling.items()]
        if self.chat:
            flags += ["--chat", "--system", SYSTEM]
        ended = self.cli(
            "run", self.folder, "--prompt", PROMPT, "--gen", TOKENS, "--stop", STOP, *flags
        )
        assert ended.status == 0, ended.err

    def by_batch(self, sampling):
        lines = self.folder.parent / "jobs.jsonl"
        lines.write_text(json.dumps(self.body(sampling)))
        ended = self.cli("run", self.folder, "--batch", lines)
        assert ended.status == 0, ended.err

    def by_http(self, sampling):
        """`k3tui serve` runs in this process, so that its jobs are seen, until SIGINT."""
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        route = "chat/completions" if self.chat else "completions"
        exited = False

        def listening():
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", port)) == 0

        def post():
            try:
                wait_until(lambda: exited or listening())
                url = f"http://127.0.0.1:{port}/v1/{route}"
                return httpx2.post(url, json=self.body(sampling), timeout=120, trust_env=False)
            finally:
                if not exited:
                    signal.raise_signal(signal.SIGINT)

        with ThreadPoolExecutor(1) as pool:
            response = pool.submit(post)
            ended = self.cli("serve", self.folder, "--host", "127.0.0.1", "--port", port)
            exited = True
        assert ended.status == 0, ended.err
        assert response.result().status_code == 200, response.result().text

    def by_app(self, sampling):
        settings = {"max_tokens": TOKENS, "stop": STOP} | sampling
        if self.chat:
            settings |= {"mode": "chat", "system": SYSTEM}
        (self.home / "config").mkdir(parents=True, exist_ok=True)
        lines = [f"{key} = {json.dumps(value)}\n" for key, value in settings.items()]
        (self.home / "config/config.toml").write_text("".join(lines))
        app = K3App(Controller(load_settings()), str(self.folder))
        drive(lambda pilot, _: send(pilot, PROMPT), app)

    def by_api(self, sampling):
        prompt = [Message(**message) for message in self.messages] if self.chat else PROMPT
        chat = Chat() if self.chat else None
        with Model(self.folder) as model:
            job = Job(
                model,
                prompt,
                max_tokens=TOKENS,
                stop=STOP,
                chat=chat,
                sampling=Sampling(**sampling),
            )
            list(generate(job))


@pytest.fixture(params=["text", "chat"])
def front_ends(request, tmp_path, home, cli, monkeypatch):
    folder = copy_model(DEMO, tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps(MODEL_DEFAULTS))
    submitted, submit = [], Scheduler.submit

    def recording(scheduler, *jobs):
        submitted.extend(jobs)
        submit(scheduler, *jobs)

    monkeypatch.setattr(Scheduler, "submit", recording)
    return FrontEnds(folder, home, cli, submitted, chat=request.param == "chat")


def test_sampling_that_is_stated_in_full_is_the_same_everywhere(front_ends):
    expected = front_ends.seen("api", IN_FULL)
    assert expected.request["sampling"] == Sampling(**IN_FULL) and expected.generated_ids
    for front_end in ("flags", "batch", "http", "app"):
        assert front_ends.seen(front_end, IN_FULL) == expected, front_end


def test_the_server_and_the_app_take_the_model_s_defaults(front_ends):
    expected = front_ends.seen("api", MODEL_DEFAULTS | {"seed": 7})
    for front_end in ("http", "app"):
        assert front_ends.seen(front_end, {"seed": 7}) == expected, front_end


def test_run_batches_and_the_api_are_greedy_by_default(front_ends):
    # On purpose: a script gets the same answer every time, whatever the model's defaults are.
    expected = front_ends.seen("api", {})
    assert expected.request["sampling"] == Sampling(temperature=0, repetition_penalty=1)
    for front_end in ("flags", "batch"):
        assert front_ends.seen(front_end, {}) == expected, front_end
