"""The route that records a profiler trace."""

import asyncio
from collections.abc import Awaitable, Callable

from fastapi import APIRouter
from pydantic import BaseModel, Field

from outrider_router.api.bodies import Body
from outrider_router.api.body_reader import JsonRoute
from outrider_router.api.openapi import documented_responses
from outrider_router.errors import SHUTTING_DOWN, UnavailableError


class ProfileBody(Body):
    """How long to record."""

    seconds: float = Field(default=1, gt=0, le=5)  # streams pause for about as long again


class Traces(BaseModel):
    """The recorded traces."""

    traces: list[str] = Field(description="A file on the server's host for each shard.")


def profiling_routes(record: Callable[[float], Awaitable[list[str]]]) -> APIRouter:
    routes = APIRouter(route_class=JsonRoute)

    @routes.post("/profile", responses=documented_responses(Traces))
    async def profile(body: ProfileBody) -> Traces:
        """Record the next seconds with torch's profiler. Needs `--profile-dir`."""
        try:
            return Traces(traces=await record(body.seconds))
        except asyncio.CancelledError:  # by the end of the drain
            raise UnavailableError(SHUTTING_DOWN) from None

    return routes
