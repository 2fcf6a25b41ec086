"""Drives the real app, on the real engine, with Textual's pilot."""

import asyncio
import threading
import time

from helpers import DEMO, PATIENCE
from textual._context import visible_screen_stack

from k3tui.app import K3App
from k3tui.config import load_settings
from k3tui.engine.engine import Engine
from k3tui.screens.controller import Controller


def new_app(model=DEMO, **settings):
    defaults = {"max_tokens": 12, "seed": 1}
    return K3App(Controller(load_settings().changed(defaults | settings)), str(model))


def drive(script, app=None, size=(120, 40)):
    app = app or new_app()

    async def run():
        async with app.run_test(size=size, notifications=True) as pilot:
            await idle(pilot)
            await script(pilot, app.main)

    try:
        asyncio.run(run())
    finally:
        app.controller.close()


async def until(pilot, condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, f"gave up waiting:\n{on_screen(pilot.app)}"
        await asyncio.sleep(0.02)
    await pilot.pause()


async def idle(pilot):
    await pilot.pause()
    await until(pilot, lambda: not pilot.app.main.busy)


async def sees(pilot, words):
    await until(pilot, lambda: words in on_screen(pilot.app))


async def send(pilot, text):
    pilot.app.main.prompt.set_value(text)
    await pilot.press("enter")
    await idle(pilot)


def on_screen(app):
    visible_screen_stack.set(app._background_screens)  # or what is behind a dialog is cached blank
    return "\n".join(strip.text for strip in app.screen._compositor.render_strips())


class Gate:
    """Holds up the engine before a sweep, as a slow disk would, until it is opened or stopped."""

    def __init__(self, monkeypatch, after):
        self.reached, self.opened, self._left = False, threading.Event(), after
        self.progress = None  # for the held sweep to report. It is None again once that is done
        real = Engine.sweep

        def sweep(engine, runs, stopping, *rest):
            self._left -= 1
            self.reached = self._left < 0
            while self.reached and not stopping() and not self.opened.wait(0.01):
                if self.progress:
                    yield self.progress
                    self.progress = None
            return (yield from real(engine, runs, stopping, *rest))

        monkeypatch.setattr(Engine, "sweep", sweep)
