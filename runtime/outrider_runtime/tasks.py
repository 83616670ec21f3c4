"""Waiting for several tasks."""

import asyncio
from collections.abc import Awaitable, Iterable
from typing import Any, TypeVar

_Result = TypeVar("_Result")


async def all_of(calls: Iterable[Awaitable[_Result]]) -> list[_Result]:
    """None of them outlives the first failure."""
    tasks = [asyncio.ensure_future(call) for call in calls]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


async def first_of(*tasks: asyncio.Future[Any], seconds: float | None = None) -> None:
    await asyncio.wait(tasks, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
