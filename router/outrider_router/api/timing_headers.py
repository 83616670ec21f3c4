"""TGI's response headers."""

from outrider_router.api.app_state import AppState
from outrider_router.engine.request_output import RequestOutput
from outrider_router.inputs.generate_request import GenerateRequest


def opening_headers(app_state: AppState, request: GenerateRequest) -> dict[str, str]:
    """Those that a stream has too."""
    return {
        "x-compute-type": app_state.compute_type,
        "x-compute-characters": str(request.characters),
    }


def timing_headers(request: GenerateRequest, output: RequestOutput) -> dict[str, str]:
    firsts, times = output.outputs[:: request.choices], output.times()
    values = {
        "x-prompt-tokens": sum(len(completion.prompt_ids) for completion in firsts),
        "x-generated-tokens": output.generated_tokens,
        **{f"x-{name.replace('_', '-')}": time * 1000 for name, time in times._asdict().items()},
    }
    whole = {name: str(int(value)) for name, value in values.items()}
    return {"x-compute-time": f"{times.total_time:.6f}"} | whole
