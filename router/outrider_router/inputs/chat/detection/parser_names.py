"""The values of --tool-call-parser and --reasoning-parser, which are vLLM's, and their formats."""

from outrider_router.outputs.formats import catalog
from outrider_router.outputs.formats.description import ReasoningFormat, ToolFormat
from outrider_runtime.errors import StartupError

RESPONSE_TEMPLATE = "hf"  # for both flags: the checkpoint's `response_template`

_GLM = (catalog.GLM_4_5, catalog.GLM_4_7)
# Where one of vLLM's parsers reads several formats, the chat template decides between them.
TOOL_PARSERS: dict[str, tuple[ToolFormat, ...]] = {
    **{name: (one,) for name, one in catalog.TOOL_FORMATS.items()},
    **dict.fromkeys(("granite4", "qwen3_json"), (catalog.HERMES,)),
    **dict.fromkeys(("qwen3_coder", "mimo", "step3p5"), (catalog.QWEN_XML,)),
    **dict.fromkeys(("glm45", "ling3", "poolside_v1"), _GLM),
    **dict.fromkeys(("muse_glimmer", "musespark"), (catalog.MUSE,)),
    "glm47": _GLM[::-1],
    "llama4_pythonic": (catalog.PYTHONIC,),
    "mistral": (catalog.MISTRAL_WITH_ARGS, catalog.MISTRAL),
}

_WITH_THINK_TAGS = (
    *("deepseek_v3", "deepseek_v4", "deepseek_v41", "glm45", "glm47", "holo2", "kimi_k2", "ling3"),
    *("mimo", "minimax_m2", "nemotron_v3", "olmo3", "poolside_v1", "qwen3", "step3", "step3p5"),
)
REASONING_PARSERS: dict[str, ReasoningFormat] = {
    **catalog.REASONING_FORMATS,
    **dict.fromkeys(_WITH_THINK_TAGS, catalog.THINK),
    **dict.fromkeys(("muse_glimmer", "musespark"), catalog.MUSE_CHANNELS),
}


def check_parser_names(tool_call_parser: str | None, reasoning_parser: str | None) -> None:
    """Refuses a name that is unknown, and two that do not go together."""
    for flag, name, known in (
        ("--tool-call-parser", tool_call_parser, TOOL_PARSERS),
        ("--reasoning-parser", reasoning_parser, REASONING_PARSERS),
    ):
        if name and name not in (names := sorted([*known, RESPONSE_TEMPLATE])):
            raise StartupError(
                f"{flag} {name} is unknown; leave the flag out to have it chosen from the chat "
                f"template, or give one of: {', '.join(names)}"
            )
    if tool_call_parser in TOOL_PARSERS and reasoning_parser in REASONING_PARSERS:
        needed = TOOL_PARSERS[tool_call_parser][0].reasoning
        if needed and needed != REASONING_PARSERS[reasoning_parser]:
            raise StartupError(
                f"--tool-call-parser {tool_call_parser} reads calls from channels, so it needs "
                f"--reasoning-parser {needed.name}, not {reasoning_parser}"
            )
