"""Clients that wait, leave, come back and ask twice, and a server that is stopped meanwhile."""

import json
import signal
from contextlib import contextmanager
from itertools import chain, islice

import httpx2
import openai
import pytest
from helpers import ALWAYS_SAVING, DEMO, K3, PROMPT, Outcome, wait_until
from pacing import LOCKSTEP, REPORT_STOPS
from serving import Served

from k3tui import Sampling

ASKED = {"model": "any", "prompt": PROMPT, "max_tokens": 40, "temperature": 1, "seed": 3}
ASKED |= {"logprobs": 0, "extra_body": {"ignore_eos": True}}
HURRIED = {
    "k3tui.engine.engine.POLL_SECONDS": 0.001,
    "k3tui.server.streaming.KEEP_ALIVE_SECONDS": 0.02,
    "k3tui.server.streaming.PADDING_DELAY_SECONDS": 0.02,
    "k3tui.server.relay.MAX_JOBS": 2,
}


@pytest.fixture
def slow(disk):
    @contextmanager
    def serve(patches, prelude=REPORT_STOPS, model=K3):
        options = {"env": disk.env, "patches": patches, "prelude": prelude}
        with Served(model, "--preset", "ultra", **options) as served:
            try:
                yield served
            finally:
                disk.open()

    return serve


@pytest.fixture
def expected(k3):
    job = Outcome(k3, tokens=40, sampling=Sampling(1, seed=3), logprobs=0).job
    return job.text, [score.logprob for score in job.generated_scores]


def gathered(chunks):
    choices = [chunk.choices[0] for chunk in chunks]
    return "".join(c.text for c in choices), [p for c in choices for p in c.logprobs.token_logprobs]


def begun(served, disk):
    """A stream that has had some tokens, and gets no more until the disk is opened."""
    stream = served.client.completions.create(stream=True, **ASKED)
    disk.allow_until(lambda: served.metric("k3tui_generated_tokens_total") >= 8)
    return stream, [next(chunk for chunk in stream if chunk.choices[0].text)]


def test_a_disconnect_keeps_the_work_and_a_repeat_joins_it(slow, disk, expected, home):
    with slow({"k3tui.server.streaming.PADDING_DELAY_SECONDS": 0}) as served:
        begun(served, disk)[0].close()
        wait_until(lambda: disk.stopped or served.metric("k3tui_jobs") == 0)
        disk.open()
        served.wait_until_idle()
        disk.close()
        assert 8 <= served.metric("k3tui_generated_tokens_total") < 40
        stream, chunks = begun(served, disk)
        with served.client.completions.with_streaming_response.create(**ASKED) as repeat:
            disk.open()
            assert gathered([repeat.parse()]) == expected
        assert gathered([*chunks, *stream]) == expected
        assert served.metric("k3tui_generated_tokens_total") == 40
        assert "disconnected" in served.log and not list(home.glob("data/states/*/job-*"))


def test_a_repeat_joins_a_job_that_is_being_cancelled(slow, disk, expected):
    with slow({}) as served:
        stream, _ = begun(served, disk)
        wait_until(lambda: disk.blocked)
        stream.close()
        wait_until(lambda: disk.stopped)
        repeat = served.client.completions.create(stream=True, **ASKED)
        disk.open()
        assert gathered(repeat) == expected
        assert served.metric("k3tui_generated_tokens_total") == 40


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM], ids=str)
@pytest.mark.slow
def test_a_request_goes_on_after_a_restart(how, slow, disk, expected, home):
    often = ALWAYS_SAVING if how == signal.SIGKILL else {}
    with slow(often) as served:
        stream, _ = begun(served, disk)
        disk.allow_until(lambda: not often or list(home.glob("data/states/*/job-*")))
        served.process.send_signal(how)
        wait_until(lambda: disk.stopped or served.process.poll() is not None)
        disk.open()
        with pytest.raises((openai.APIError, httpx2.TransportError)):
            list(stream)
        assert served.process.wait() == (0 if how == signal.SIGTERM else -how)
    with Served(K3) as served:
        assert gathered(served.client.completions.create(stream=True, **ASKED)) == expected
        assert served.metric("k3tui_generated_tokens_total") < 40


def test_a_long_wait_is_kept_alive_and_holds_up_no_other_route(slow, disk):
    body = {"prompt": PROMPT * 20, "max_tokens": 1, "temperature": 0}
    streamed = body | {"stream": True}

    def processed():
        """From a stream that joins only now, so its first keep-alive is not an old one."""
        with served.http.stream("POST", "/v1/completions", json=streamed) as joined:
            line = next(line for line in joined.iter_lines() if "prompt_progress" in line)
        return json.loads(line.removeprefix("data: "))["prompt_progress"]["processed"]

    with (
        slow(HURRIED, LOCKSTEP) as served,
        served.http.stream("POST", "/v1/completions", json=body) as whole,
        served.http.stream("POST", "/v1/completions", json=streamed) as stream,
    ):
        letters = chain.from_iterable(whole.iter_text())
        assert list(islice(letters, 2)) == [" ", " "]
        assert served.http.get("/v1/models").is_success
        refused = served.http.post("/v1/completions", json={"prompt": [[1], [2]]})
        assert refused.status_code == 429
        disk.allow_until(processed)
        assert 0 < processed() < 240
        disk.open()
        assert stream.read().endswith(b"data: [DONE]\n\n")
        assert json.loads("".join(letters))["choices"][0]["text"]


@pytest.mark.slow
def test_agents_get_events_that_they_count_and_then_each_apis_error(slow, disk):
    import anthropic

    patches = HURRIED | {"k3tui.server.messages.output.PING_SECONDS": 0}
    patches["k3tui.server.relay.MAX_JOBS"] = 3
    with slow(patches, model=DEMO) as served:
        asked = {"model": "any", "stream": True}
        chat = asked | {"max_tokens": 9, "messages": [{"role": "user", "content": "Hi"}]}
        response = served.client.responses.create(input="Hi", **asked)
        thinking = served.anthropic.messages.create(**chat)
        plain = served.anthropic.messages.create(thinking={"type": "disabled"}, **chat)
        assert [event.type for event in islice(response, 5)][1:] == ["response.in_progress"] * 4
        for stream, kind in ((thinking, "thinking"), (plain, "text")):
            _, start, *deltas = islice(stream, 5)
            assert start.content_block.type == kind
            assert [getattr(event.delta, kind) for event in deltas] == [""] * 3

        with pytest.raises(openai.RateLimitError):
            served.client.responses.create(input="Hi", **asked)
        with pytest.raises(anthropic.RateLimitError, match="rate_limit_error"):
            served.anthropic.messages.create(**chat)

        served.process.terminate()
        wait_until(lambda: disk.stopped)
        disk.open()
        *_, last = response
        assert last.type == "response.failed" and "stopping" in last.response.error.message
        with pytest.raises(anthropic.APIStatusError, match="stopping"):
            list(thinking)


def test_a_job_that_cannot_fit_fails_alone():
    with Served(K3, "--memory", "200MB") as served:
        huge = ASKED | {"prompt": [1] * 200_000}
        with pytest.raises(openai.BadRequestError, match="too small for a context of 200,000"):
            served.client.completions.create(**huge)
        with pytest.raises(openai.APIError, match="too small"):
            list(served.client.completions.create(stream=True, **huge))
        assert served.client.completions.create(**ASKED).usage.completion_tokens == 40


def test_a_key(cli):
    assert "Give --api-key" in cli("serve", K3, "--host", "0.0.0.0").err
    with Served(K3, "--api-key", "secret", "--allow-host", "Box") as served:
        with pytest.raises(openai.AuthenticationError):
            served.client.models.list()
        assert served.client.with_options(api_key="secret").models.list().data
        assert served.http.get(
            "/metrics", headers={"x-api-key": "secret", "host": "box"}
        ).is_success
        assert served.http.get("/health").is_success
        assert "Choose another" in cli("serve", K3, "--port", served.url.rpartition(":")[2]).err


def test_requests_with_no_seed_each_get_a_sample_and_keep_it(slow, disk, home):
    unseeded = ASKED | {"seed": None, "temperature": 100, "max_tokens": 10}

    def start_of(stream):
        tokens = (token for chunk in stream for token in chunk.choices[0].logprobs.tokens)
        return tuple(islice(tokens, 3))

    with slow({}) as served:
        streams = [served.client.completions.create(stream=True, **unseeded) for _ in range(3)]
        assert served.metric("k3tui_jobs") == 3
        disk.allow_until(lambda: served.metric("k3tui_generated_tokens_total") >= 3 * 4)
        starts = set(map(start_of, streams))
        assert len(starts) == 3
        for stream in streams:
            stream.close()
        wait_until(lambda: served.log.count("disconnected") == 3)
        disk.open()
        served.wait_until_idle()
        assert len(list(home.glob("data/states/*/job-*"))) == 3

        def ask_again():
            return tuple(
                served.client.completions.create(**unseeded).choices[0].logprobs.tokens[:3]
            )

        assert {ask_again() for _ in range(3)} == starts
        assert ask_again() not in starts
