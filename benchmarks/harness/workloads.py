"""The workloads, as lengths in tokens. Prompts are random ids, and EOS is ignored."""

import random
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Workload:
    """A set of requests, and how they are sent."""

    lengths: list[tuple[int, int]]  # each request's own prompt tokens, and its output tokens
    shared_tokens: int = 0  # put before every prompt
    is_shared_cached: bool = True  # they are sent once before the clock starts
    turns: int = 1  # each request is sent this often, its prompt longer by its own tokens each time
    concurrency: int | None = None  # None sends all at once
    temperature: float = 0.0
    top_p: float | None = None
    top_k: int | None = None
    presence_penalty: float | None = None
    counts_input: bool = False
    schema: dict[str, Any] | None = None  # every output must follow it


def _mixed_lengths() -> list[tuple[int, int]]:
    rng = random.Random(0)  # the seed alone moves the result by about 2%
    return [(rng.randint(100, 1024), rng.randint(100, 1024)) for _ in range(256)]


def _steady(concurrency: int) -> Workload:
    """Each client sends its next request as soon as its last one ends."""
    rng = random.Random(0)
    lengths = [(256, rng.randint(32, 160)) for _ in range(3 * concurrency)]
    return Workload(lengths, concurrency=concurrency, temperature=0.6)


_RECORD = {
    "name": {"type": "string", "maxLength": 24},
    "city": {"type": "string", "maxLength": 16},
    "note": {"type": "string", "maxLength": 40},
    "age": {"type": "integer", "minimum": 0, "maximum": 120},
    "member": {"type": "boolean"},
}
_RECORDS = {
    "type": "array",
    "minItems": 100,  # more than any output has room for
    "items": {
        "type": "object",
        "properties": _RECORD,
        "required": list(_RECORD),
        "additionalProperties": False,
    },
}

SUITES = {
    "gpu": {
        "single": Workload([(128, 256)]),
        "single-sampled": Workload([(128, 256)], temperature=0.7, top_p=0.8, top_k=20),
        "eight": Workload([(512, 256)] * 8, temperature=0.6, top_p=0.9),
        "nucleus": Workload(
            [(128, 256)] * 64, temperature=0.7, top_p=0.8, top_k=20, presence_penalty=1
        ),
        "short": _steady(256),
        "mixed": Workload(_mixed_lengths(), temperature=0.6),
        "prefix": Workload([(64, 128)] * 64, shared_tokens=8192),
        "agent": Workload(
            [(768, 96)] * 16, shared_tokens=4096, is_shared_cached=False, turns=8, temperature=0.6
        ),
        "long": Workload([(30_000, 256)]),
        "prefill": Workload([(2048, 1)] * 32, counts_input=True),
        "free": Workload([(128, 256)] * 64, temperature=0.6),
        "schema": Workload([(128, 256)] * 64, temperature=0.6, schema=_RECORDS),
    },
    "saturated": {"thousand": Workload([(1000, 1000)] * 1000)},
    "curve": {str(count): _steady(count) for count in (1, 4, 16, 32, 64, 128, 256)},
    "cpu": {
        "single": Workload([(64, 128)] * 3, concurrency=1),
        "batch": Workload([(128, 64)] * 32, concurrency=16),
        "prefix": Workload([(20, 16)] * 16, shared_tokens=1500, concurrency=4),
    },
}
