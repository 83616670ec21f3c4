"""The application: each dialect's routes, and the middleware and HTTP server in front of them."""

import uvicorn
from fastapi import FastAPI, Request, Response

from outrider_router.api.admin import routes as admin
from outrider_router.api.admin.info import ServerInfo
from outrider_router.api.anthropic import routes as anthropic
from outrider_router.api.anthropic.errors import AnthropicErrors
from outrider_router.api.app_state import AppState
from outrider_router.api.audio import routes as audio
from outrider_router.api.body_reader import BodyReader
from outrider_router.api.cohere import routes as cohere
from outrider_router.api.cohere.errors import CohereErrors
from outrider_router.api.error_responses import add_error_handlers
from outrider_router.api.library_overrides import AppWithKey, HttpServer, guarded_protocol
from outrider_router.api.middleware.authentication import OPENAPI_PATH, ApiKeyMiddleware
from outrider_router.api.middleware.cors import OriginMiddleware
from outrider_router.api.middleware.error_format import ErrorFormatMiddleware
from outrider_router.api.middleware.readiness import ReadinessMiddleware
from outrider_router.api.middleware.request_context import RequestContextMiddleware
from outrider_router.api.model_tasks import PATHS, Task, unserved_error
from outrider_router.api.openai import embeddings
from outrider_router.api.openai import routes as openai
from outrider_router.api.openai.errors import OpenAIErrors
from outrider_router.api.openai_responses import routes as openai_responses
from outrider_router.api.platforms import routes as platforms
from outrider_router.api.tei import routes as tei
from outrider_router.api.tei.errors import TeiErrors
from outrider_router.api.tgi import routes as tgi
from outrider_router.api.tgi import tokenize
from outrider_router.api.tgi.errors import TgiErrors
from outrider_router.api.vllm import routes as vllm
from outrider_router.telemetry.spans import SpanSettings
from outrider_runtime import __version__
from outrider_runtime.config import ServerConfig

# Each has `create_router(app_state)`, and `HANDLERS`, which names its routes' spans. It is served
# if the model has one of these tasks.
DIALECTS = {
    tgi: {Task.GENERATE},
    openai: {Task.GENERATE},
    openai_responses: {Task.GENERATE},
    anthropic: {Task.GENERATE},
    platforms: {Task.GENERATE},
    audio: {Task.TRANSCRIBE},
    embeddings: {Task.EMBED},
    cohere: {Task.SCORE},
    vllm: {Task.SCORE, Task.CLASSIFY},
    tei: {Task.EMBED, Task.SCORE, Task.CLASSIFY},
    tokenize: set(Task),
}
# The first that applies is used.
ERROR_FORMATS = (AnthropicErrors(), CohereErrors(), OpenAIErrors(), TeiErrors(), TgiErrors())
SECONDS_TO_SEND_ERRORS = 2  # after the drain


def create_app(app_state: AppState, about: ServerInfo) -> FastAPI:
    """The API key and the origin are checked in front of it: see `create_http_server`."""
    config = app_state.config.server
    app = (AppWithKey if config.api_key else FastAPI)(
        title="Outrider",
        version=__version__,
        openapi_url=OPENAPI_PATH,
        swagger_ui_oauth2_redirect_url=None,
        redoc_url=None,
        redirect_slashes=False,
    )
    app.state.bodies = BodyReader(config.payload_limit, config.client_timeout)
    add_error_handlers(app)
    for dialect, tasks in DIALECTS.items():
        if tasks.intersection(app_state.tasks):
            app.include_router(dialect.create_router(app_state))
    app.include_router(admin.create_router(app_state, about))
    _refuse_other_tasks(app, app_state)
    return app


def _refuse_other_tasks(app: FastAPI, app_state: AppState) -> None:
    """These come last, so a request reaches one only if no route that is served has its path."""

    async def refuse(request: Request) -> Response:
        raise unserved_error(app_state.tasks)

    paths = {path for dialect in DIALECTS for _, path in dialect.HANDLERS}.union(*PATHS.values())
    if alias := app_state.config.server.aip_predict_route:
        paths.add(alias)
    for path in paths:
        app.add_route(path, refuse, ["POST"], include_in_schema=False)
    if Task.GENERATE not in app_state.tasks:
        methods = ["GET", "POST", "DELETE"]
        app.add_route("/v1/responses/{rest:path}", refuse, methods, include_in_schema=False)


def create_http_server(
    readiness: ReadinessMiddleware, config: ServerConfig, spans: SpanSettings
) -> HttpServer:
    """It can serve while the model loads: `readiness` is given the application later."""
    handlers = {key: value for one in (*DIALECTS, admin) for key, value in one.HANDLERS.items()}
    if config.aip_predict_route:
        handlers.setdefault(("POST", config.aip_predict_route), handlers["POST", "/vertex"])
    app = ApiKeyMiddleware(readiness, config) if config.api_key else readiness
    guarded = ErrorFormatMiddleware(OriginMiddleware(app, config), ERROR_FORMATS)
    http_config = uvicorn.Config(
        RequestContextMiddleware(guarded, spans, handlers),
        http=guarded_protocol(config.client_timeout),
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        timeout_keep_alive=75,  # longer than the idle time of common clients and load balancers
        timeout_graceful_shutdown=config.graceful_termination_timeout + SECONDS_TO_SEND_ERRORS,
    )
    return HttpServer(http_config)
