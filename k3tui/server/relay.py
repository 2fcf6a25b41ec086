"""Relays jobs' events from a Worker's thread to the clients that wait in the event loop.

A job belongs to its request, not to a connection. A client that sends an equal request joins it.
Once its last client has gone it is cancelled, and the next equal request resumes it. A sampled
request with no seed asks for a sample of its own, so it takes only a job whose client has gone.
"""

import asyncio
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, count

from starlette.exceptions import HTTPException

from k3tui.generation.events import Finished, Started, Token
from k3tui.generation.job import Job
from k3tui.generation.logprobs import Scores
from k3tui.scheduler.checkpoints import Checkpoints
from k3tui.scheduler.progress import JobProgress
from k3tui.scheduler.scheduler import Scheduler
from k3tui.scheduler.worker import Failed, JobEvent, Worker
from k3tui.server.completion import MAX_PROMPT_TOKENS, CompletionJobs, Usage

MAX_JOBS = 256  # waiting or running

OutputEvent = Token | Finished
Update = dict[int, range]  # the places of new events, by the index of their choice


class EventLog:
    """A job's events. Their scores are kept apart, where they take a tenth of the memory."""

    def __init__(self, job: Job, events: Iterable[OutputEvent] = ()) -> None:
        self.events: list[OutputEvent] = []
        self.scores = Scores(job.request.logprobs or 0)  # of each Token, if the job has any
        for event in events:
            if isinstance(event, Token) and job.request.logprobs is not None:
                self.scores.append(event.score)
                self.events.append(replace(event, score=None))
            else:
                self.events.append(event)

    def __len__(self) -> int:
        return len(self.events)

    def extend(self, later: "EventLog") -> None:
        self.events += later.events
        self.scores.data += later.scores.data


@dataclass(eq=False)
class JobStream:
    """A job's output from its first token on, so that a client may join at any time."""

    key: str
    job: Job
    loop: asyncio.AbstractEventLoop
    log: EventLog
    started: bool = False  # for the Worker's thread. Only the event loop changes the rest
    error: Exception | None = None
    clients: set[asyncio.Event] = field(default_factory=set)  # each is set at every change

    @property
    def finished(self) -> bool:
        return len(self.log) > 0 and isinstance(self.log.events[-1], Finished)

    def notify(self) -> None:
        for client in self.clients:
            client.set()


class Completion:
    """One client's view of the jobs that it asked for, which has one for each choice."""

    def __init__(self, streams: Sequence[JobStream], samples: int, scheduler: Scheduler) -> None:
        self.streams = streams
        self.user_agent = ""
        self.changed = asyncio.Event()
        self._samples = samples
        self._scheduler = scheduler

    async def updates(self, timeout: float) -> AsyncGenerator[Update, None]:
        """Yields new events until every job has finished, and raises the error of one that fails.

        After `timeout` seconds with no event, it yields an empty Update.
        """
        sent = [0] * len(self.streams)
        finished = False
        while not finished:
            with suppress(TimeoutError):
                async with asyncio.timeout(timeout):
                    await self.changed.wait()
            self.changed.clear()
            update: Update = {}
            for index, stream in enumerate(self.streams):
                if len(stream.log) > sent[index]:
                    update[index] = range(sent[index], len(stream.log))
                    sent[index] = len(stream.log)
            finished = all(stream.finished for stream in self.streams)
            error = next((stream.error for stream in self.streams if stream.error), None)
            if update or not error:
                yield update
            if error:
                raise error

    def usage(self) -> Usage:
        events = chain.from_iterable(stream.log.events for stream in self.streams)
        reasoning = sum(isinstance(each, Token) and each.channel == "reasoning" for each in events)
        return Usage.of([stream.job for stream in self.streams], self._samples, reasoning)

    def progress(self) -> JobProgress:
        """From any thread: the progress of the job that has longest to go."""
        each = (self._scheduler.progress(stream.job) for stream in self.streams)
        return max(each, key=lambda progress: progress.seconds_left)

    def prompt_progress(self) -> tuple[int, int]:
        """The positions of its jobs' prompts that are cached or prefilled, and their total."""
        processed = total = 0
        for stream in self.streams:
            progress = self._scheduler.progress(stream.job)
            length = len(stream.job.prompt)
            processed += min(progress.cached + int(progress.prefilled), length)
            total += length
        return processed, total


class JobRelay:
    """Runs clients' jobs on a Worker whose Scheduler has these Checkpoints."""

    def __init__(
        self, worker: Worker, checkpoints: Checkpoints, on_token: Callable[[], None]
    ) -> None:
        self._worker = worker
        self._checkpoints = checkpoints
        self._on_token = on_token
        self._streams: dict[str, JobStream] = {}
        self.completions: list[Completion] = []  # replaced whole, for other threads' sake

    def __len__(self) -> int:
        """The jobs that are waiting or running."""
        return len(self._streams)

    def jobs(self) -> list[Job]:
        """From any thread: the jobs that are waiting or running."""
        return [stream.job for stream in self._streams.copy().values()]

    # ---- In the event loop ----

    @contextmanager
    def subscribe(self, jobs: CompletionJobs) -> Iterator[Completion]:
        """Joins those of the jobs that are running already, and submits the others.

        At the end, it cancels any that no other client waits for.
        """
        loop = asyncio.get_running_loop()
        by_key = self._with_own_samples(jobs.by_key)
        new = [
            JobStream(key, job, loop, EventLog(job))
            for key, job in by_key.items()
            if key not in self._streams
        ]
        self._check_room(new)
        if not self._submit(new):
            raise _stopping_error()
        self._streams.update({stream.key: stream for stream in new})

        streams = [self._streams[key] for key in by_key]
        completion = Completion(streams, jobs.samples, self._worker.scheduler)
        for stream in streams:
            stream.clients.add(completion.changed)
            if len(stream.log):
                completion.changed.set()
        self.completions = [*self.completions, completion]
        try:
            yield completion
        finally:
            self.completions = [each for each in self.completions if each is not completion]
            for stream in streams:
                stream.clients.remove(completion.changed)
                if not stream.clients:
                    self._worker.scheduler.cancel(stream.job)

    def _with_own_samples(self, by_key: dict[str, Job]) -> dict[str, Job]:
        """The jobs by their keys. If they draw with no seed, those are keys that no client has."""
        sampling = next(iter(by_key.values())).request.sampling
        if sampling.temperature == 0 or sampling.seed is not None:
            return by_key
        begun = [*self._streams, *self._checkpoints.saved_keys()]
        own = {self._unclaimed_key(key, begun): job for key, job in by_key.items()}
        for key, job in own.items():
            self._checkpoints.assign_key(job, key)
        return own

    def _unclaimed_key(self, key: str, begun: Iterable[str]) -> str:
        """`key` or a numbered variant of it that no client waits for, preferably a `begun` one."""
        stem = key.removesuffix(".state")
        candidates = chain(
            (other for other in begun if other.startswith(stem)),
            [key],
            (f"{stem}.{number}.state" for number in count(2)),
        )
        streams = self._streams
        return next(each for each in candidates if not (each in streams and streams[each].clients))

    def _check_room(self, new: Sequence[JobStream]) -> None:
        streams = [*self._streams.values(), *new]
        prompt_tokens = sum(len(stream.job.prompt) for stream in streams)
        if len(streams) > MAX_JOBS or prompt_tokens > MAX_PROMPT_TOKENS:
            raise HTTPException(429, "The queue is full. Try again once some requests are done.")

    def _submit(self, streams: Sequence[JobStream]) -> bool:
        return self._worker.submit({each.job: partial(self._on_event, each) for each in streams})

    def _append(self, stream: JobStream, events: EventLog) -> None:
        stream.log.extend(events)
        if stream.finished:
            del self._streams[stream.key]
        stream.notify()

    def _interrupted(self, stream: JobStream) -> None:
        """A client may have joined after the job was cancelled, and then it is submitted again."""
        if not stream.clients:
            del self._streams[stream.key]
        elif not self._submit([stream]):
            self._fail(stream, _stopping_error())

    def _fail(self, stream: JobStream, error: Exception) -> None:
        del self._streams[stream.key]
        stream.error = error
        stream.notify()

    # ---- In the Worker's thread ----

    def _on_event(self, stream: JobStream, event: JobEvent) -> None:
        match event:
            case Started(job) if not stream.started:
                stream.started = True
                if not job.generated:
                    return
                from_checkpoint = EventLog(job, job.replay_tokens())
                handle = partial(self._append, stream, from_checkpoint)
            case Token(job):
                self._on_token()
                handle = partial(self._append, stream, EventLog(job, [event]))
            case Finished(reason="interrupted"):
                handle = partial(self._interrupted, stream)
            case Finished(job):
                self._checkpoints.remove(job)
                handle = partial(self._append, stream, EventLog(job, [event]))
            case Failed(error=error):
                handle = partial(self._fail, stream, error)
            case _:
                return
        with suppress(RuntimeError):  # the loop has closed
            stream.loop.call_soon_threadsafe(handle)


def _stopping_error() -> HTTPException:
    return HTTPException(503, "The server is stopping. The same request will go on from here.")
