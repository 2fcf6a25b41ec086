"""One engine for the app's sessions and for clients, and what other processes learn of it."""

import asyncio

import openai
import psutil
import pytest
from driving import Gate, drive, idle, new_app, sees, send, until
from helpers import DEMO, K3, spawn, wait_until
from serving import Served

from k3tui.engine.engine import Engine
from k3tui.running import running_processes

TALE = "Once upon a time there was a poor woodcutter who lived by a great forest. " * 6


async def start_serving(pilot, main):
    await main.run_action("serve('0')")
    await sees(pilot, "Serving demo")
    return openai.AsyncOpenAI(base_url=main.controller.server.url, api_key="any", max_retries=0)


def complete(client, prompt=TALE):
    return client.completions.create(model="demo", prompt=prompt, max_tokens=6, temperature=0)


def test_clients_share_sweeps_with_sessions_and_never_their_states(monkeypatch, cli):
    alone = cli("run", DEMO, "--prompt", TALE, "--gen", 6, "--no-cache").out

    async def script(pilot, main):
        await send(pilot, TALE)
        client = await start_serving(pilot, main)
        first = await complete(client)
        assert first.choices[0].text == alone
        assert first.usage.prompt_tokens_details.cached_tokens == 0

        gate = Gate(monkeypatch, after=0)
        sizes, gated = [], Engine.sweep

        def sweep(engine, runs, *rest):
            sizes.append(len(runs))
            return gated(engine, runs, *rest)

        monkeypatch.setattr(Engine, "sweep", sweep)
        waiting = asyncio.create_task(complete(client, "The king"))
        await sees(pilot, "AsyncOpenAI")
        main.prompt.set_value(" Then")
        await pilot.press("enter")
        await until(pilot, lambda: main.controller.reply)
        await until(pilot, lambda: "AsyncOpenAI: " in running_processes()[0].progress)
        gate.opened.set()
        await waiting
        await idle(pilot)
        assert max(sizes) == 2
        await client.close()

    drive(script, new_app(max_tokens=6))
    assert cli("status").out == "Nothing is running.\n"


def test_a_change_of_model_is_never_silent_for_clients():
    async def script(pilot, main):
        client = await start_serving(pilot, main)
        before = await complete(client, "The king")
        main.switcher.load(str(K3))
        await sees(pilot, "Paused: demo")
        with pytest.raises(openai.InternalServerError, match="does not have demo open"):
            await complete(client)
        await idle(pilot)
        main.switcher.load("demo")
        await sees(pilot, "Serving demo")
        assert (await complete(client, "The king")).choices == before.choices

        await main.run_action("serve")
        await sees(pilot, "/v1/completions 200")
        await pilot.press("enter")
        await until(pilot, lambda: not main.sidebar.display)
        await until(pilot, lambda: not is_listening(client.base_url.port))
        await client.close()

    drive(script, new_app("demo"))


def is_listening(port):
    return any(each.laddr.port == port for each in psutil.Process().net_connections())


def test_status_covers_run_and_serve_and_the_second_is_told_of_the_first(cli):
    with Served(DEMO) as served:
        wait_until(lambda: f"Serving at {served.url}/v1: idle" in cli("status").out)
        assert f"`k3tui serve` (process {served.process.pid})" in cli("stop").out
        assert "share the disk" in cli("run", DEMO, "--prompt", "Once", "--gen", 1).err
        assert "share the disk" not in cli("run", K3, "--ids", 1, "--gen", 1).err
        run = spawn("run", K3, "--ids", 1, "--gen", 4000, "--ignore-eos", "--quiet")
        try:
            wait_until(lambda: "of 4,000" in cli("status").out)
        finally:
            run.kill()
            run.communicate()
        assert [each.command for each in running_processes()] == ["serve"]
    assert cli("status").out == "Nothing is running.\n"
