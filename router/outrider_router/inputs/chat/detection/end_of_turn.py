"""The tokens with which a model ends its turn, which its config may not list as EOS."""

_GLM = ("<|observation|>", "<|user|>")
_LLAMA = ("<|eom_id|>", "<|eot_id|>", "<|eom|>", "<|eot|>")  # Llama 3's, and Llama 4's

# By the name of the tool format.
END_OF_TURN: dict[str, tuple[str, ...]] = {
    "functiongemma": ("<start_function_response>", "<end_of_turn>"),
    "gemma4": ("<|tool_response>", "<turn|>"),
    "glm45": _GLM,
    "glm47": _GLM,
    "inkling": ("<|content_model_end_sampling|>",),
    "llama3_json": _LLAMA,
    "llama4_json": _LLAMA,
    "muse": ("<|eot|>",),
    "openai": ("<|call|>", "<|return|>"),
    "pythonic": _LLAMA,
}
