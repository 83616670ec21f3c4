"""The fields of OpenAI's and vLLM's requests that are refused by name.

test_every_field.py fails if OpenAI's SDK has a field that is neither read, refused, nor listed
there as having no effect on the output.
"""

from outrider_router.api.bodies import Unsupported

_NO_AUDIO = "answers are text only"
_NO_TRANSFER = Unsupported("caches are not transferred between servers", ({},))
_NO_MEDIA_SETTINGS = Unsupported("media are prepared as the model's own files say", ({},))
_NO_TOOL_SEARCH = Unsupported("there is no tool search to load it later", (False,))
_NO_TAGS = Unsupported("use tools with strict, or a Lark grammar")

REFUSED = {
    "ec_transfer_params": _NO_TRANSFER,
    "kv_transfer_params": _NO_TRANSFER,
    "return_weight_versions": Unsupported("the weights have no versions", (False,)),
    "structural_tag": _NO_TAGS,
    "use_beam_search": Unsupported("there is no beam search", (False,)),
    "vllm_xargs": Unsupported("there are no extensions to read it", ({},)),
}
REFUSED_IN_COMPLETIONS = REFUSED | {
    "prompt_embeds": Unsupported("send text or token ids", ([],)),
    "suffix": Unsupported("write the model's fill-in-the-middle tokens in the prompt", ("",)),
    "thinking_token_budget": Unsupported("only a chat has reasoning; use max_tokens", (-1,)),
}
REFUSED_IN_CHAT = REFUSED | {
    "audio": Unsupported(_NO_AUDIO),
    "media_io_kwargs": _NO_MEDIA_SETTINGS,
    "mm_processor_kwargs": _NO_MEDIA_SETTINGS,
    "modalities": Unsupported(_NO_AUDIO, (["text"], [])),
    "moderation": Unsupported("there is no moderation model"),
    "web_search_options": Unsupported("there is no web search"),
}
REFUSED_IN_MESSAGES = {
    "audio": Unsupported(_NO_AUDIO),
    "task": Unsupported("task markers do not reach the chat template"),
    "tools": Unsupported("give them in the request's own tools", ([],)),
}
REFUSED_IN_PARTS = dict.fromkeys(
    ("audio_embeds", "file", "image_embeds", "video_embeds"),
    Unsupported("content may have text, image_url, video_url, audio_url and input_audio parts"),
)
REFUSED_IN_TOOLS = {"defer_loading": _NO_TOOL_SEARCH}
REFUSED_IN_FUNCTIONS = {"defer_loading": _NO_TOOL_SEARCH}
REFUSED_IN_STRUCTURED_OUTPUTS = {
    "disable_additional_properties": Unsupported(
        "set additionalProperties in the schema", (False,)
    ),
    "structural_tag": _NO_TAGS,
}
