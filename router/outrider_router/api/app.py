from fastapi import FastAPI, Response
from fastapi.responses import JSONResponse

from outrider_router import __version__
from outrider_router.api.failures import handle_failures
from outrider_router.api.info import ServerInfo
from outrider_router.api.native import native_routes
from outrider_router.api.openai import openai_routes
from outrider_router.generator import Generator


def create_app(generator: Generator, about: ServerInfo) -> FastAPI:
    app = FastAPI(title="Outrider", version=__version__, openapi_url=None)
    handle_failures(app)
    app.include_router(native_routes(generator))
    app.include_router(openai_routes(generator, about.model_id))

    @app.get("/health")
    async def health() -> Response:
        if generator.closed_because is not None:
            return JSONResponse({"error": "unhealthy", "error_type": "healthcheck"}, 503)
        return Response()

    @app.get("/info")
    async def info() -> ServerInfo:
        return about

    return app
