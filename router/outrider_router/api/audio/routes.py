"""OpenAI's audio routes, and the root, to which the Hub's client posts."""

from functools import partial

from fastapi import APIRouter, Response

from outrider_router.api.app_state import AppState
from outrider_router.api.audio.bodies import AudioForm
from outrider_router.api.audio.responses import AudioResponder, DeferredResponse
from outrider_router.api.openapi import documented_responses
from outrider_router.telemetry.request_context import Handler, current_request_context

_TRANSCRIPTIONS = Handler("transcriptions", "transcription")
# The root is not listed, since on other models it is another dialect's.
HANDLERS = {
    ("POST", "/v1/audio/transcriptions"): _TRANSCRIPTIONS,
    ("POST", "/v1/audio/translations"): Handler("translations", "translation"),
}


def create_router(app_state: AppState) -> APIRouter:
    routes = APIRouter(tags=["Audio"], responses=documented_responses())
    responder = AudioResponder(app_state)
    form = _request_body("multipart/form-data", AudioForm.model_json_schema())
    file = _request_body("audio/*", {"type": "string", "format": "binary"})
    streams = documented_responses(streams=True)

    @routes.post("/v1/audio/transcriptions", openapi_extra=form, responses=streams)
    async def transcriptions() -> Response:
        """The recording's text, in its own language."""
        return DeferredResponse(partial(responder.openai, "transcribe"))

    @routes.post("/v1/audio/translations", openapi_extra=form, responses=streams)
    async def translations() -> Response:
        """The recording's text, in English."""
        return DeferredResponse(partial(responder.openai, "translate"))

    @routes.post("/", openapi_extra=file)
    async def automatic_speech_recognition() -> Response:
        """A bare file, or JSON with the file in base64 as `inputs`."""
        current_request_context().set_handler(_TRANSCRIPTIONS)
        return DeferredResponse(responder.hub)

    return routes


def _request_body(media_type: str, schema: object) -> dict[str, object]:
    return {"requestBody": {"required": True, "content": {media_type: {"schema": schema}}}}
