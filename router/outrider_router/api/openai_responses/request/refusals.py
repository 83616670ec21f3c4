"""What the Responses API has and this server refuses by name.

test_responses_fields.py fails if OpenAI's SDK has a field that is neither read, refused, nor
listed there as having no effect on the output.
"""

from outrider_router.api.bodies import Unsupported
from outrider_router.api.chat_only_fields import chat_only_fields

_NO_BACKGROUND = "a response runs only while its request is open"
_NO_FILES = Unsupported("there is no file storage; send an image_url, which may be a data URL")

IN_REQUESTS = {
    "background": Unsupported(_NO_BACKGROUND, (False,)),
    "background_options": Unsupported(_NO_BACKGROUND, ({},)),
    "context_management": Unsupported("there is no compaction; use truncation", ([],)),
    "conversation": Unsupported("use previous_response_id"),
    "moderation": Unsupported("there is no moderation model"),
    "personality": Unsupported("describe it in instructions"),
    "prompt": Unsupported("there are no stored prompts; use instructions and input"),
    # Those of chat completions and of vLLM, which would change the output.
    **chat_only_fields("text.format"),
    "logprobs": Unsupported("use top_logprobs or include", (False,)),
    "max_completion_tokens": Unsupported("use max_output_tokens"),
    "max_tokens": Unsupported("use max_output_tokens"),
    "messages": Unsupported("use input"),
    "previous_input_messages": Unsupported("use input or previous_response_id", ([],)),
    "reasoning_effort": Unsupported("use reasoning.effort"),
    "verbosity": Unsupported("use text.verbosity", ("medium",)),
}
IN_REASONING = {
    "experimental": Unsupported("there is no persistent reasoning", ({},)),
    "mode": Unsupported("the only mode is standard", ("standard",)),
}
IN_CACHE_OPTIONS = {
    "prewarm": Unsupported("send the request with max_output_tokens set to 1", (False,))
}
IN_IMAGE_OPTIONS = {
    "context_compression": Unsupported("images are not compressed", ("auto", "disabled"))
}
IN_TOOLS = {
    "allowed_callers": Unsupported(
        "only the model calls tools",
        (["direct"], ["direct", "programmatic"], ["programmatic", "direct"]),
    ),
    "defer_loading": Unsupported("there is no tool search to load it later", (False,)),
}
IN_CALLS = {"caller": Unsupported("only the model calls tools", ({"type": "direct"},))}
IN_AUDIO = {"file_id": Unsupported("there is no file storage; send an audio_url")}
IN_IMAGES = {"file_id": _NO_FILES}
IN_MESSAGES = {"tool_calls": Unsupported("send each call as a function_call item", ([],))}
