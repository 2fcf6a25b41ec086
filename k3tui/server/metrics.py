"""What the server measures, for its log and for Prometheus at `/metrics`."""

from collections.abc import Callable
from dataclasses import dataclass

from prometheus_client import CollectorRegistry, Counter, Gauge, ProcessCollector

from k3tui.generation.events import Notice, Sweep
from k3tui.model import Model
from k3tui.server.completion import Usage
from k3tui.server.errors import DISCONNECTED
from k3tui.units import format_time


@dataclass(frozen=True)
class RequestStats:
    """How a request for a completion ended. One that was refused has no usage."""

    status: int
    usage: Usage | None = None
    seconds: float = 0
    first_token_seconds: float = 0

    def __str__(self) -> str:
        """Its line in the log."""
        line = "disconnected" if self.status == DISCONNECTED else str(self.status)
        usage = self.usage
        if not usage:
            return line
        line += f": {usage.prompt_tokens - usage.cached_tokens:,} new"
        line += f", {usage.cached_tokens:,} reused"
        line += f", {usage.completion_tokens:,} generated in {format_time(self.seconds)}"
        if usage.completion_tokens > 1 and self.first_token_seconds:
            first = format_time(self.first_token_seconds)
            pace = (self.seconds - self.first_token_seconds) / (usage.completion_tokens - 1)
            line += f" ({first} to the first, then {format_time(pace)} each)"
        return line


class Metrics:
    def __init__(self, model: Model, count_jobs: Callable[[], int]) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"k3tui_{name}", meaning, labels, registry=self.registry)

        def gauge(name: str, meaning: str, read: Callable[[], int]) -> None:
            Gauge(f"k3tui_{name}", meaning, registry=self.registry).set_function(read)

        self._requests = counter("requests", "Completions by status; 499 is a disconnect", "status")
        self._prompt_tokens = counter("prompt_tokens", "Tokens in prompts, cached or not")
        self._cached_tokens = counter("cached_tokens", "Tokens in prompts that needed no prefill")
        self._generated_tokens = counter("generated_tokens", "Tokens generated for clients")
        self._sweeps = counter("sweeps", "Forward passes through the weights")
        self._sweep_seconds = counter("sweep_seconds", "Time in sweeps")
        self._disk_wait = counter("disk_wait_seconds", "Time in sweeps spent waiting for the disk")
        self._read_bytes = counter("read_bytes", "Weights read from the disk")
        gauge("jobs", "Jobs that are waiting or running", count_jobs)
        gauge("pinned_layers", "Layers held in memory", lambda: model.engine.plan.pinned_layers)

    def record_request(self, stats: RequestStats) -> None:
        self._requests.labels(stats.status).inc()
        if stats.usage:
            self._prompt_tokens.inc(stats.usage.prompt_tokens)
            self._cached_tokens.inc(stats.usage.cached_tokens)

    def record_token(self) -> None:
        self._generated_tokens.inc()

    def on_event(self, event: Sweep | Notice) -> None:
        """A listener for a Worker, which counts its sweeps."""
        if not isinstance(event, Sweep):
            return
        if event.positions:
            self._sweeps.inc()
        self._sweep_seconds.inc(event.seconds)
        self._disk_wait.inc(event.disk_wait_seconds)
        self._read_bytes.inc(event.bytes_read)
