"""Fields of chat completions that the Responses and Messages APIs both lack, and refuse by name.

A client that moves between the APIs keeps its `extra_body`, and should not lose a constraint.
"""

from outrider_router.api.bodies import Unsupported

_NEUTRAL_VALUES: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("add_special_tokens", "chat_template", "prompt_logprobs", "tool_prompt"), ()),
    **dict.fromkeys(("allowed_token_ids", "repetition_detection", "truncate_prompt_tokens"), ()),
    **dict.fromkeys(("bad_words", "documents", "logprob_token_ids", "stop_token_ids"), ([],)),
    **dict.fromkeys(("continue_final_message", "echo", "logprobs"), (False,)),
    **dict.fromkeys(("return_prompt_text", "return_token_ids"), (False,)),
    **dict.fromkeys(("add_generation_prompt", "include_reasoning"), (True,)),
    "logit_bias": ({},),
    "min_tokens": (0,),
    "n": (1,),
    "verbosity": ("medium",),
}
_CONSTRAINTS = (
    *("guided_choice", "guided_grammar", "guided_json", "guided_regex"),
    *("guided_whitespace_pattern", "response_format", "structured_outputs"),
)
ONLY_IN_CHAT = "only /v1/chat/completions has it"


def chat_only_fields(format_field: str) -> dict[str, Unsupported]:
    """`format_field` is where the dialect takes a JSON Schema."""
    return {
        **{name: Unsupported(ONLY_IN_CHAT, values) for name, values in _NEUTRAL_VALUES.items()},
        **dict.fromkeys(_CONSTRAINTS, Unsupported(f"use {format_field}")),
        "function_call": Unsupported("use tool_choice"),
        "functions": Unsupported("use tools", ([],)),
    }
