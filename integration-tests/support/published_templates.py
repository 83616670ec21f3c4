"""Chat templates with tools: those that trl ships, and short ones of our own for the rest."""

from functools import cache
from importlib.metadata import distribution
from pathlib import Path

_TRL = Path(distribution("trl").locate_file("trl/chat_templates"))  # importing trl takes seconds

_TURNS = (
    "{% for tool in tools or [] %}[tool] {{ tool | tojson }}{% endfor %}"
    "{% for m in messages %}[{{ m.role }}]{{ '' }}"
    "{% if m.reasoning_content %}THOUGHT{% endif %}{{ m.content }}"
    "{% if m.tool_calls %}START{% for c in m.tool_calls %}{% set f = c.function %}"
    "CALL{% if not loop.last %}BETWEEN{% endif %}{% endfor %}FINISH{% endif %}</s>{% endfor %}"
    "{% if add_generation_prompt %}[assistant]OPENING{% endif %}"
)
_JSON = "{{ f.arguments | tojson }}"
_VALUE = "{{ v if v is string else v | tojson }}"
_THINK = "<think>{{ m.reasoning_content }}</think>"


def _template(call, start="", between="", finish="", thought="", opening=""):
    source = _TURNS
    parts = {"THOUGHT": thought, "OPENING": opening, "BETWEEN": between, "FINISH": finish}
    for name, part in (parts | {"START": start}).items():
        source = source.replace(name, "{{ '' }}" + part)
    return source.replace("%}CALL{%", "%}" + call + "{%")


def _each_argument(text):
    return "{% for k, v in f.arguments.items() %}" + text + "{% endfor %}"


def _json_call(key="arguments", more=""):
    return '{"name": "{{ f.name }}", "' + key + '": ' + _JSON + more + "}"


def _dsml(section):
    tag = "\uff5cDSML\uff5c"
    key = "<" + tag + 'parameter name="{{ k }}" string="{{ (v is string) | tojson }}">'
    arguments = _each_argument(f"{key}{_VALUE}</{tag}parameter>\n")
    call = "<" + tag + 'invoke name="{{ f.name }}">\n' + f"{arguments}</{tag}invoke>\n"
    return _template(call, f"\n\n<{tag}{section}>\n", "", f"</{tag}{section}>", _THINK, "<think>")


# No package that the tests install has the published ones. These are ours: each writes calls and
# reasoning as its family's published template does, in a conversation of a simpler form.
OWN_TEMPLATES = {
    "own_deepseek_v3_2": _dsml("function_calls"),
    "own_deepseek_v4": _dsml("tool_calls"),
    "own_granite_3": (
        "{% if tools %}Respond with <|tool_call|> and a list. {{ tools | tojson }}{% endif %}"
        "{% for m in messages %}[{{ m.role }}]{{ m.content }}</s>{% endfor %}"
        "{% if add_generation_prompt %}[assistant]{% endif %}"
    ),
    "own_kimi_k2": _template(
        "<|tool_call_begin|>{{ c.id }}<|tool_call_argument_begin|>" + _JSON + "<|tool_call_end|>",
        start="<|tool_calls_section_begin|>",
        finish="<|tool_calls_section_end|>",
        thought=_THINK,
        opening="<think>",
    ),
    "own_llama_4_json": _template(_json_call("parameters")).replace(
        "{{ m.content }}",
        "{{ '<|python_start|>' ~ m.content ~ '<|python_end|>' if m.tool_calls else m.content }}",
    ),
    "own_llama_4_pythonic": _template(
        "{{ f.name }}("
        + _each_argument(
            "{{ k }}={{ v | tojson if v is string else v }}{{ ', ' if not loop.last }}"
        )
        + ")",
        *("[", ", ", "]"),
    ),
    "own_minimax_m2": _template(
        '<invoke name="{{ f.name }}">\n'
        + _each_argument('<parameter name="{{ k }}">' + _VALUE + "</parameter>\n")
        + "</invoke>\n",
        start="\n<minimax:tool_call>\n",
        finish="</minimax:tool_call>",
        thought="<think>\n{{ m.reasoning_content }}\n</think>\n\n",
        opening="<think>\n",
    ),
    "own_mistral_v0_3": _template(
        "{{ raise_exception('ids have 9 characters') if c.id | length != 9 }}"
        + _json_call(more=', "id": "{{ c.id }}"'),
        *("[TOOL_CALLS] [", ", ", "]"),
    ),
    "own_nemotron_nano_v2": _template(
        _json_call(), "<TOOLCALL>[", ", ", "]</TOOLCALL>", opening="<think>\n"
    ),
    "own_seed_oss": _template(
        "\n<seed:tool_call>\n<function={{ f.name }}>\n"
        + _each_argument("<parameter={{ k }}>{{ v }}</parameter>\n")
        + "</function>\n</seed:tool_call>",
        thought="<seed:think>{{ m.reasoning_content }}</seed:think>\n",
    ),
}
NAMES = [*sorted(path.stem for path in _TRL.glob("*.jinja")), *OWN_TEMPLATES]


@cache
def source_of(name):
    return OWN_TEMPLATES.get(name) or (_TRL / f"{name}.jinja").read_text(encoding="utf-8")
