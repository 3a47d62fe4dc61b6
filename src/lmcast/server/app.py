"""The server's HTTP routes, as a FastAPI application."""

import contextlib
from collections.abc import AsyncIterator

from fastapi import FastAPI, Request
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.responses import Response
from starlette.routing import Route

from lmcast.server.apis import POST_ROUTES, anthropic, ollama, openai_chat
from lmcast.server.apis.base import Body, Json
from lmcast.server.errors import ApiError, api_error
from lmcast.server.exchange import Exchange
from lmcast.server.guards import error_response, guards
from lmcast.server.log import Logged, RequestLog
from lmcast.server.models import ServedModel
from lmcast.server.page import PAGE_FOLDER, page_files, page_response
from lmcast.server.service import Service


def make_app(service: Service, log: RequestLog) -> FastAPI:
    """Build the application, whose lifespan starts and stops the service's threads."""
    models = service.models

    @contextlib.asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        with service.threads, models.loop.running():
            yield

    async def refuse(request: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):  # no route takes this path with this method
            routes = (route for route in app.routes if isinstance(route, Route))
            known = ", ".join(f"{min(r.methods or ())} {r.path_format}" for r in routes)
            message = (
                f"there is no route {request.method} {request.url.path:.80}; use one of: {known}"
            )
            error = ApiError(error.status_code, message, "unknown_route")
        return error_response(api_error(error), request.scope)

    middleware = [Middleware(Logged, log), *guards(service.policy.access)]
    app = FastAPI(lifespan=lifespan, openapi_url=None, middleware=middleware)
    app.add_exception_handler(HTTPException, refuse)
    app.add_exception_handler(ApiError, refuse)
    page = page_files()

    def model_entry(request: Request, name: str, model: ServedModel) -> Json:
        api = anthropic if "anthropic-version" in request.headers else openai_chat
        entry: Json = api.model_entry(name, model)
        return entry

    @app.api_route("/", methods=["GET", "HEAD"])
    async def chat_page() -> Response:
        return page_response(page, "index.html")

    @app.get(PAGE_FOLDER + "{name}")
    async def page_file(name: str) -> Response:
        return page_response(page, name)

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Json:
        return {"status": "ok"}

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/v1/models")
    async def list_models(request: Request) -> Json:
        entries = [model_entry(request, *named) for named in models.listed.items()]
        ends = {"first_id": entries[0]["id"], "last_id": entries[-1]["id"], "has_more": False}
        return {"object": "list", "data": entries, **ends, "max_body": service.policy.max_body}

    @app.get("/v1/models/{name:path}")
    async def show_model(request: Request, name: str) -> Json:
        model, adapter = models.find(name)
        return model_entry(request, adapter or model.name, model)

    @app.get("/api/tags")
    async def tags() -> Json:
        return {"models": [ollama.model_entry(*named) for named in models.listed.items()]}

    @app.get("/api/ps")
    async def loaded() -> Json:
        return {"models": [ollama.loaded_entry(model) for model in models.all if model.runner]}

    @app.api_route("/api/version", methods=["GET", "HEAD"])
    async def version() -> Json:
        return {"version": ollama.VERSION}

    def add_post_route(path: str, kind: type[Body]) -> None:
        @app.post(path)
        async def exchange() -> Response:
            return Exchange(service, kind)

    for route in POST_ROUTES.items():
        add_post_route(*route)
    return app
