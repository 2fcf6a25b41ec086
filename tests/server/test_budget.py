"""A server's budget is a cap, whatever its clients ask for, and none pays for another's request."""

import re
import sys
from pathlib import Path

import pytest
from helpers import DEMO, K3, PROMPT, Outcome
from serving import Served

BUDGET = 200_000_000

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads the peak RSS from /proc")


def peak_rss(served):
    status = Path(f"/proc/{served.process.pid}/status").read_text()
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", status)[1])


def post(served, prompt, **fields):
    return served.http.post("/v1/completions", json={"prompt": prompt, **fields})


def test_large_requests_are_refused_and_the_reply_beside_them_goes_on(disk, k3):
    flags = ("--memory", "200MB", "--trunk-gb", 0, "--cache-gb", 0)
    asked = {"model": "any", "prompt": PROMPT, "max_tokens": 6, "temperature": 0}
    with Served(K3, *flags, env=disk.env) as served:
        try:
            stream = served.client.completions.create(
                stream=True, extra_body={"ignore_eos": True}, **asked
            )
            disk.allow_until(lambda: served.metric("k3tui_generated_tokens_total") >= 1)
            refusals = {
                "limit of 2,000,000": post(served, [1] * 40_000, n=128),
                "of 128 samples would take": post(served, [1] * 2000, n=128, logprobs=100),
            }
        finally:
            disk.open()
        for words, refusal in refusals.items():
            assert refusal.status_code == 400 and words in refusal.text
        assert "".join(chunk.choices[0].text for chunk in stream) == Outcome(k3, tokens=6).job.text
        assert peak_rss(served) <= BUDGET

        many = {"n": 32, "ignore_eos": True, "temperature": 0, "logprobs": 100}
        assert post(served, PROMPT, **many, max_tokens=2).is_success
        before = peak_rss(served)
        choices = post(served, PROMPT, **many, max_tokens=30).json()["choices"]
        assert [len(choice["logprobs"]["top_logprobs"]) for choice in choices] == [30] * 32
        assert peak_rss(served) - before < 12_000_000  # as objects, they take twice that


@pytest.mark.slow
def test_counting_and_storing_stay_within_the_budget():
    def count(words):
        messages = [{"role": "user", "content": "a1" * words}]
        return served.http.post("/v1/messages/count_tokens", json={"messages": messages})

    with Served(DEMO, "--memory", "250MB") as served:
        large = {"input": [{"role": "user", "content": "Hi", "id": "x" * 1_000_000}]}
        ids = [
            served.http.post("/v1/responses", json=large | {"max_output_tokens": 0}).json()["id"]
            for _ in range(3)
        ]
        follow_ups = [
            served.http.post("/v1/responses", json={"previous_response_id": id_, "max_tokens": 0})
            for id_ in (ids[0], ids[2])
        ]
        assert [answer.status_code for answer in follow_ups] == [400, 200]  # 1% holds two

        assert count(10_000).json()["input_tokens"] > 20_000
        refusal = count(900_000)
        assert refusal.status_code == 400 and "Counting that prompt would take" in refusal.text
        assert peak_rss(served) <= 250_000_000
