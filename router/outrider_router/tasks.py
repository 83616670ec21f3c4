"""Waiting for several tasks."""

import asyncio
from collections.abc import Awaitable, Iterable
from typing import TypeVar

_Result = TypeVar("_Result")


async def all_of(calls: Iterable[Awaitable[_Result]]) -> list[_Result]:
    """None of them outlives the first failure."""
    tasks = [asyncio.ensure_future(call) for call in calls]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
