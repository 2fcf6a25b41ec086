"""The server's routes. Only the two that generate ever wait for a sweep."""

import time
from collections.abc import Callable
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

from k3tui.errors import K3Error
from k3tui.model import Model, check_ids
from k3tui.request.footprint import reserving
from k3tui.request.images import with_placeholders
from k3tui.request.openai import unknown_fields
from k3tui.request.prompt import encode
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
from k3tui.server.metrics import Metrics, RequestStats
from k3tui.server.protocol import OpenAIFormat, error_response, parse_completion
from k3tui.server.relay import JobRelay
from k3tui.server.streaming import CompletionResponse
from k3tui.validation import checked

_Handler = Callable[[Json], Response]

_CHAT_PATH = "/v1/chat/completions"
_TEXT_PATH = "/v1/completions"
_MAX_LOGGED_FIELDS = 100


class Server:
    """Serves a model as `name`, from a Worker whose Scheduler has these Checkpoints.

    `app` is an ASGI application. The caller runs it, and closes the Worker.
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
    ) -> None:
        self._model = model
        self._name = name
        self._log = log
        self._logged_fields: set[str] = set()
        self._created = int(time.time())
        self._bodies = BodyReader()
        # One at a time, so that their memory does not add up. A large body may have to wait for a
        # sweep to make room, and that holds up no small one.
        self._small_bodies = anyio.CapacityLimiter(1)
        self._large_bodies = anyio.CapacityLimiter(1)
        self._relay = JobRelay(worker, checkpoints)
        self._metrics = Metrics(model, partial(len, self._relay))
        worker.listeners.append(self._metrics.on_event)

        failures = (HTTPException, K3Error, MemoryError, ClientDisconnect, Exception)
        self.app = Starlette(
            routes=[
                self._post(_CHAT_PATH, partial(self._complete, _CHAT_PATH)),
                self._post(_TEXT_PATH, partial(self._complete, _TEXT_PATH)),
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

    def clients(self) -> list[Client]:
        """From any thread: the requests that are waiting or running."""
        return [Client(each.user_agent, each.progress()) for each in self._relay.completions]

    def _post(self, path: str, handler: _Handler) -> Route:
        """A route with a JSON body. Its handler runs in a thread, as encoding can take seconds."""

        def handle(body: bytearray) -> Response:
            busy = len(self._relay) > 0
            with reserving(self._model, parsing_bytes(body), "Parsing that body", busy=busy):
                return handler(parse_body(body))

        async def endpoint(request: HTTPRequest) -> Response:
            async with self._bodies.read(request) as body:
                limiter = self._large_bodies if len(body) > SMALL_BODY_BYTES else self._small_bodies
                return await anyio.to_thread.run_sync(handle, body, limiter=limiter)

        return Route(path, endpoint, methods=["POST"])

    async def _refuse(self, request: HTTPRequest, error: Exception) -> Response:
        """The response to an error. Its message may quote a prompt, so it is never logged."""
        if isinstance(error, ClientDisconnect):
            error = HTTPException(DISCONNECTED, "The request was cut short.")
        path = request.scope["path"]
        if path in (_CHAT_PATH, _TEXT_PATH):
            self._record(path, RequestStats(status_of(error)))
        return error_response(error)

    # ---- Completions ----

    def _complete(self, path: str, body: Json) -> Response:
        request = parse_completion(body, self._model, chat=path == _CHAT_PATH)
        self._log_unknown_fields(body)
        return CompletionResponse(
            self._relay,
            make_jobs(self._model, request.requests, self._relay.jobs()),
            partial(OpenAIFormat, self._name, request),
            partial(self._record, path),
            stream=request.stream,
        )

    def _log_unknown_fields(self, body: Json) -> None:
        for name in unknown_fields(body):
            shown = repr(name[:40])
            if shown not in self._logged_fields and len(self._logged_fields) < _MAX_LOGGED_FIELDS:
                self._logged_fields.add(shown)
                self._log(f"Ignoring the unknown field {shown}, now and in later requests.")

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
        (request,) = parse_completion(body, self._model, chat=chat).requests
        prompt = encode(self._model, request, omit_date=True)
        return with_placeholders(self._model, prompt.ids, prompt.images)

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
