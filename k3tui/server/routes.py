"""The server's routes. Only those that generate ever wait for a sweep."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Annotated

import anyio
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import ClientDisconnect
from starlette.requests import Request as HTTPRequest
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Scope

from k3tui.errors import K3Error
from k3tui.model import Model, check_ids
from k3tui.request.footprint import reserving
from k3tui.request.openai import unknown_fields
from k3tui.scheduler.checkpoints import Checkpoints
from k3tui.scheduler.worker import Worker
from k3tui.server.access import Access, AccessMiddleware
from k3tui.server.bodies import (
    SMALL_BODY_BYTES,
    BodyReader,
    Flag,
    Json,
    json_response,
    parse_body,
    parsing_bytes,
)
from k3tui.server.clients import Client
from k3tui.server.completion import make_jobs
from k3tui.server.errors import DISCONNECTED, status_of
from k3tui.server.messages.output import MessagesFormat, anthropic_error
from k3tui.server.messages.request import translate_message
from k3tui.server.metrics import Metrics, RequestStats
from k3tui.server.protocol import CompletionRequest, OpenAIFormat, openai_error, parse_completion
from k3tui.server.relay import Completion, JobRelay
from k3tui.server.responses.output import ResponsesFormat, new_id
from k3tui.server.responses.request import input_items, stored_ids, translate_response
from k3tui.server.responses.store import ResponseStore
from k3tui.server.streaming import CompletionResponse, WireFormat
from k3tui.server.tokens import prompt_ids
from k3tui.server.translation import Translation
from k3tui.validation import checked

_Handler = Callable[[Json], Response]

_CHAT_PATH = "/v1/chat/completions"
_TEXT_PATH = "/v1/completions"
_RESPONSES_PATH = "/v1/responses"
_MESSAGES_PATH = "/v1/messages"
_GENERATING_PATHS = (_CHAT_PATH, _TEXT_PATH, _RESPONSES_PATH, _MESSAGES_PATH)
_MAX_NOTES = 100


class Server:
    """Serves a model as `name`, from a Worker whose Scheduler has these Checkpoints.

    `app` is an ASGI application. The caller runs it, and closes the Worker. With `allow_control`,
    plain prompts may have control tokens by default. Chats still may not.
    """

    def __init__(
        self,
        model: Model,
        worker: Worker,
        checkpoints: Checkpoints,
        *,
        name: str,
        access: Access,
        log: Callable[[str], None],
        allow_control: bool = False,
    ) -> None:
        self._model = model
        self._name = name
        self._log = log
        self._allow_control = allow_control
        self._notes: set[str] = set()
        self._store = ResponseStore(model)
        self._created = int(time.time())
        self._bodies = BodyReader()
        # One at a time, so that their memory does not add up. A large body may have to wait for a
        # sweep to make room, and that holds up no small one.
        self._small_bodies = anyio.CapacityLimiter(1)
        self._large_bodies = anyio.CapacityLimiter(1)
        self._worker = worker
        self._metrics = Metrics(model, lambda: len(self._relay))
        self._relay: JobRelay = JobRelay(worker, checkpoints, self._metrics.record_token)
        worker.listeners.append(self._metrics.on_event)

        failures = (HTTPException, K3Error, MemoryError, ClientDisconnect, Exception)
        self.app = Starlette(
            routes=[
                self._post(_CHAT_PATH, partial(self._complete, _CHAT_PATH)),
                self._post(_TEXT_PATH, partial(self._complete, _TEXT_PATH)),
                self._post(_RESPONSES_PATH, self._respond),
                self._post(_MESSAGES_PATH, self._message),
                self._post(f"{_MESSAGES_PATH}/count_tokens", self._count_tokens),
                self._post("/tokenize", self._tokenize),
                self._post("/detokenize", self._detokenize),
                Route("/tokenizer_info", self._tokenizer_info),
                Route("/v1/models", self._models),
                Route("/v1/models/{name:path}", self._models),
                Route("/health", self._health),
                Route("/metrics", self._prometheus),
            ],
            middleware=[Middleware(AccessMiddleware, access, error_response)],
            exception_handlers=dict.fromkeys(failures, self._refuse),
        )
        self.app.router.default = _no_route

    def close(self) -> None:
        """Stops listening to a Worker that will outlive the server."""
        ours = self._metrics.on_event
        # A new list, since the Worker's thread may be going through this one.
        self._worker.listeners = [each for each in self._worker.listeners if each != ours]

    def clients(self) -> list[Client]:
        """From any thread: the requests that are waiting or running."""
        return [Client(each.user_agent, each.progress()) for each in self._relay.completions]

    def _post(self, path: str, handler: _Handler) -> Route:
        """A route with a JSON body. Its handler runs in a thread, as encoding can take seconds."""

        def handle(body: bytearray) -> Response:
            with self._parsing(body) as parsed:
                return handler(parsed)

        async def endpoint(request: HTTPRequest) -> Response:
            async with self._bodies.read(request) as body:
                limiter = self._large_bodies if len(body) > SMALL_BODY_BYTES else self._small_bodies
                return await anyio.to_thread.run_sync(handle, body, limiter=limiter)

        return Route(path, endpoint, methods=["POST"])

    @contextmanager
    def _parsing(self, body: bytearray) -> Iterator[Json]:
        """A parsed body, with room in the budget to encode it until the block ends."""
        busy = len(self._relay) > 0
        with reserving(self._model, parsing_bytes(body), "Parsing that body", busy=busy):
            yield parse_body(body)

    async def _refuse(self, request: HTTPRequest, error: Exception) -> Response:
        """The response to an error. Its message may quote a prompt, so it is never logged."""
        if isinstance(error, ClientDisconnect):
            error = HTTPException(DISCONNECTED, "The request was cut short.")
        path = request.scope["path"]
        if path in _GENERATING_PATHS:
            self._record(path, RequestStats(status_of(error)))
        return error_response(path, error)

    # ---- Completions ----

    def _complete(self, path: str, body: Json) -> Response:
        request = self._parse(body, chat=path == _CHAT_PATH)
        self._log_unknown_fields(body)
        return self._start(path, request, partial(OpenAIFormat, self._name, request))

    def _message(self, body: Json) -> Response:
        request = self._parse_translated(translate_message(body))
        return self._start(_MESSAGES_PATH, request, partial(MessagesFormat, self._name))

    def _respond(self, body: Json) -> Response:
        with self._parsing(self._store.recall(stored_ids(body))) as stored:
            items = input_items(body, stored)
            translation, settings = translate_response(body, items)
            id_ = new_id("resp")
            store = self._store if settings.store else None
            make_format = partial(ResponsesFormat, self._name, id_, settings, store)
            response = self._start(
                _RESPONSES_PATH, self._parse_translated(translation), make_format
            )
            if store:
                store.keep_input(id_, items)
            return response

    def _parse(self, body: Json, *, chat: bool) -> CompletionRequest:
        return parse_completion(body, self._model, chat=chat, allow_control=self._allow_control)

    def _parse_translated(self, translation: Translation) -> CompletionRequest:
        request = self._parse(translation.chat, chat=True)
        self._log_unknown_fields(translation.chat)
        for kind in translation.left_out:
            self._log_once(f"Leaving out the hosted tool {kind[:40]!r}")
        return request

    def _start(
        self, path: str, request: CompletionRequest, make_format: Callable[[Completion], WireFormat]
    ) -> Response:
        """The response that runs a request's jobs, in whichever API it came."""
        return CompletionResponse(
            self._relay,
            make_jobs(self._model, request.requests, self._relay.jobs()),
            make_format,
            partial(self._record, path),
            stream=request.stream,
        )

    def _log_unknown_fields(self, body: Json) -> None:
        for name in unknown_fields(body):
            self._log_once(f"Ignoring the unknown field {name[:40]!r}")

    def _log_once(self, note: str) -> None:
        if note not in self._notes and len(self._notes) < _MAX_NOTES:
            self._notes.add(note)
            self._log(f"{note}, now and in later requests.")

    def _record(self, path: str, stats: RequestStats) -> None:
        self._metrics.record_request(stats)
        self._log(f"{path} {stats}")

    # ---- Tokens ----

    def _tokenize(self, body: Json) -> Response:
        tokenizer = self._model.need_tokenizer()
        text = checked("prompt", body.get("prompt"), Annotated[str | None, "a string"])
        add_special = checked("add_special_tokens", body.pop("add_special_tokens", None), Flag)
        control_id = tokenizer.control(text or "")
        if "messages" in body:
            ids = self._prompt_ids(body, chat=True)
        elif text == "":
            ids = []
        elif control_id is not None:  # this is how a client asks for a control token's id
            ids = [control_id]
        else:
            ids = self._prompt_ids(body, chat=False)
            if add_special is False:
                ids = ids[len(tokenizer.bos_ids) :]
        context = self._model.config.context
        return json_response({"tokens": ids, "count": len(ids), "max_model_len": context})

    def _prompt_ids(self, body: Json, *, chat: bool) -> list[int]:
        (request,) = self._parse(body, chat=chat).requests
        return prompt_ids(self._model, request, busy=len(self._relay) > 0)

    def _count_tokens(self, body: Json) -> Response:
        ids = self._prompt_ids(translate_message(body).chat, chat=True)
        return json_response({"input_tokens": len(ids)})

    def _detokenize(self, body: Json) -> Response:
        ids = checked("tokens", body.get("tokens"), Annotated[list[int], "a list of token ids"])
        text = self._model.need_tokenizer().decode(check_ids(ids, self._model.config))
        return json_response({"prompt": text})

    async def _tokenizer_info(self, _: HTTPRequest) -> Response:
        tokenizer = self._model.need_tokenizer()
        end_ids = sorted(tokenizer.end_ids or self._model.stop_ids)
        return json_response(
            {
                "eos_token": tokenizer.decode(end_ids[:1]) or None,
                "bos_token": tokenizer.decode(tokenizer.bos_ids) or None,
                "chat_template": tokenizer.chat_template or None,
            }
        )

    # ---- Status ----

    async def _models(self, request: HTTPRequest) -> Response:
        model = {
            "id": self._name,
            "object": "model",
            "created": self._created,
            "owned_by": "k3tui",
            "max_model_len": self._model.config.context,
        }
        return json_response(model if request.path_params else {"object": "list", "data": [model]})

    async def _health(self, _: HTTPRequest) -> Response:
        return json_response({"status": "ok"})

    async def _prometheus(self, _: HTTPRequest) -> Response:
        return Response(generate_latest(self._metrics.registry), media_type=CONTENT_TYPE_LATEST)


def error_response(path: str, error: Exception) -> Response:
    """An error in the shape of the API that a path belongs to."""
    return anthropic_error(error) if path.startswith(_MESSAGES_PATH) else openai_error(error)


async def _no_route(scope: Scope, *_: object) -> None:
    """Clients take a bare "Not Found" for a wrong model name."""
    raise HTTPException(
        404,
        f"There is no route {scope['path'][:80]!r}. Check the client's base URL: this server has "
        f"{', '.join(_GENERATING_PATHS)}.",
    )
