"""TGI's response headers."""

from outrider_router.api.app_state import Served
from outrider_router.engine.request_output import Answer
from outrider_router.inputs.generate_request import Query


def opening_headers(served: Served, query: Query) -> dict[str, str]:
    """Those that a stream has too."""
    return {"x-compute-type": served.compute_type, "x-compute-characters": str(query.characters)}


def timing_headers(query: Query, answer: Answer) -> dict[str, str]:
    firsts, times = answer.generations[:: query.choices], answer.times()
    values = {
        "x-prompt-tokens": sum(len(generation.choice.prompt_ids) for generation in firsts),
        "x-generated-tokens": answer.generated_tokens,
        **{f"x-{name.replace('_', '-')}": time * 1000 for name, time in times._asdict().items()},
    }
    whole = {name: str(int(value)) for name, value in values.items()}
    return {"x-compute-time": f"{times.total_time:.6f}"} | whole
