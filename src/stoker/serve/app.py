"""The routes."""

import contextlib
import traceback
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from stoker.errors import InputError, Say
from stoker.kit.jev import Invalid
from stoker.kit.spec import Service
from stoker.serve import openapi
from stoker.serve.admission import Admission, parsed
from stoker.serve.batching import Batcher
from stoker.serve.jev import LocalJev
from stoker.serve.predicting import Predicting
from stoker.serve.replies import Refusal, Unprocessable, reply
from stoker.serve.settings import Settings
from stoker.serve.stand_in import StandIn

Handler = Callable[[Request], Awaitable[Response]]


@dataclass(frozen=True)
class Model:
    service: Service
    name: str
    release_date: str


class App:
    def __init__(self, model: Model | None, settings: Settings, say: Say) -> None:
        self._say, self._admission, self._batcher = say, Admission(settings), Batcher()
        self._statuses = Counter[int]()
        self._predicting = Predicting(model.service, settings, self._batcher) if model else None
        local = _local_jev(model, settings, self._batcher) if model else None
        for note in local.answerer.notes(settings.max_error) if local else ():
            say(note)
        self.stand_in = StandIn(local, settings, say) if settings.upstream else None
        self._jev = self.stand_in or local
        description = openapi.description(self._predicting, self._jev is not None, bool(settings.key_env))
        # These tell nothing of the model, so that a probe or a browser needs no key.
        pages = {
            "/health": lambda: reply({"status": "ready"}),
            "/openapi.json": lambda: reply(description),
            "/docs": lambda: openapi.page(description),
        }
        handlers: dict[tuple[str, str], Handler] = {("GET", "/stats"): self._stats}
        if self._predicting:
            handlers["POST", "/predict"] = self._predict
        if self._jev:
            handlers |= {("POST", "/v1/systemone"): self._system_one, ("GET", "/v1/models"): self._models}
        routes = [Route(path, self._guarded(own), methods=[how]) for (how, path), own in handlers.items()]
        routes += [Route(path, _open_to_all(page)) for path, page in pages.items()]
        self.asgi = Starlette(
            routes=routes, exception_handlers={HTTPException: _no_such_route}, lifespan=self._lifespan
        )
        self.asgi.router.redirect_slashes = False

    @contextlib.asynccontextmanager
    async def _lifespan(self, app: Starlette) -> AsyncIterator[None]:
        yield
        self._batcher.close()
        if self.stand_in:
            await self.stand_in.close()
            self._say(self.stand_in.report())

    def _guarded(self, handler: Handler) -> Handler:
        async def guarded(request: Request) -> Response:
            try:
                self._admission.require_access(request.headers)
                response = await handler(request)
            except Refusal as refusal:
                response = refusal.reply()
            except InputError as error:
                place = error.place if isinstance(error, Invalid) else ()
                response = Unprocessable([(place, str(error))]).reply()
            except Exception:
                self._say(traceback.format_exc())
                response = Refusal(500, "The server failed on this request. Its output says why.").reply()
            self._statuses[response.status_code] += 1
            return response

        return guarded

    async def _predict(self, request: Request) -> Response:
        assert self._predicting is not None
        async with self._admission.body_of(request) as body:
            return reply({"outputs": await self._predicting.outputs(parsed(body, request.headers))})

    async def _system_one(self, request: Request) -> Response:
        assert self._jev is not None
        async with self._admission.body_of(request) as body:
            return await self._jev.system_one(body, request.headers)

    async def _models(self, request: Request) -> Response:
        assert self._jev is not None
        async with self._admission.body_of(request):
            return await self._jev.models(request.headers)

    async def _stats(self, request: Request) -> Response:
        own = {
            "statuses": dict(self._statuses),
            "in_progress": self._admission.in_progress,
            "batches": self._batcher.batches,
        }
        return reply(own | (self.stand_in.stats() if self.stand_in else {}))


def _local_jev(model: Model, settings: Settings, batcher: Batcher) -> LocalJev | None:
    if (answerer := model.service.answerer) is None:
        if settings.upstream or settings.max_error:
            raise InputError(f"--upstream and --max-error need a decide model, which {model.name} is not.")
        return None
    if settings.upstream and not answerer.logged_tasks:
        raise InputError(
            f"{model.name} did not learn from a log, so nothing bounds its disagreement with the upstream. "
            "Record one with stoker serve --upstream URL --log FILE, and train on that."
        )
    most = settings.max_rows or model.service.max_rows
    return LocalJev(answerer, batcher, model.name, model.release_date, settings.max_error, most)


def _open_to_all(page: Callable[[], Response]) -> Handler:
    async def handler(request: Request) -> Response:
        return page()

    return handler


async def _no_such_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    response = Refusal(error.status_code, f"{error.detail}. /docs lists the routes.").reply()
    response.headers.update(error.headers or {})
    return response
