"""TGI's response headers."""

import time

from outrider_router.api.served import Served
from outrider_router.generation import Answer
from outrider_router.query import Query


def opening_headers(served: Served, query: Query) -> dict[str, str]:
    """Those that a stream has too."""
    return {"x-compute-type": served.compute_type, "x-compute-characters": str(query.characters)}


def timing_headers(query: Query, answer: Answer) -> dict[str, str]:
    generations = answer.generations
    begun_at = min(generation.begun_at for generation in generations)
    inference = max(generation.ended_at for generation in generations) - begun_at
    total = time.perf_counter() - answer.received_at
    values = {
        "x-prompt-tokens": sum(len(g.choice.prompt_ids) for g in generations[:: query.choices]),
        "x-generated-tokens": sum(len(generation.tokens) for generation in generations),
        "x-total-time": total * 1000,
        "x-validation-time": (answer.queued_at - answer.received_at) * 1000,
        "x-queue-time": (begun_at - answer.queued_at) * 1000,
        "x-inference-time": inference * 1000,
        "x-time-per-token": inference * 1000 / max(len(g.tokens) for g in generations),
    }
    return {"x-compute-time": f"{total:.6f}"} | {k: str(int(v)) for k, v in values.items()}
