"""Which waiting prompts need not wait for the long ones that are being prefilled in chunks."""

from collections.abc import Iterator

from outrider_router.scheduler.request import Request
from outrider_router.scheduler.running_batch import RunningBatch


def overtakers(batch: RunningBatch, cut: list[Request]) -> Iterator[Request]:
    """Those with under half of what each of the `cut` prompts has left.

    Prompts of like length go one after another, since sharing steps would only delay them all.
    """
    if (first := batch.request_queue.first) is None or first.must_run_alone:
        return
    priority = min(request.priority for request in (first, *cut))
    tokens_left = min(batch.running[request].unscheduled_tokens for request in cut)
    for request in batch.request_queue.shorter_than(tokens_left // 2):
        if request.priority <= priority and not any(_follows(batch, request, r) for r in cut):
            yield request


def _follows(batch: RunningBatch, request: Request, ahead: Request) -> bool:
    """Whether it is another choice of that one's request, or would compute its next page too."""
    page_tokens = batch.pool.page_tokens
    end = (batch.running[ahead].scheduled_tokens // page_tokens + 1) * page_tokens
    return request.group == ahead.group or request.tokens[:end] == ahead.tokens[:end]
