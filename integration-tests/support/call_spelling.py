"""One call as each family writes it."""

# ruff: noqa: RUF001 (DeepSeek's markers have full-width bars)

import json


def to_json(value):
    return json.dumps(value, ensure_ascii=False)


def _raw(value):
    return value if isinstance(value, str) else to_json(value)


def hermes(name, arguments):
    return f"<tool_call>\n{named(name, arguments)}\n</tool_call>"


def qwen_xml(name, arguments):
    values = "".join(f"<parameter={k}>\n{_raw(v)}\n</parameter>\n" for k, v in arguments.items())
    return f"<tool_call>\n<function={name}>\n{values}</function>\n</tool_call>"


def glm(name, arguments, gap=""):
    pairs = "".join(
        f"<arg_key>{k}</arg_key>{gap}<arg_value>{_raw(v)}</arg_value>{gap}"
        for k, v in arguments.items()
    )
    return f"<tool_call>{name}{gap}{pairs}</tool_call>"


def gemma_value(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{k}:{gemma_value(v)}" for k, v in value.items()) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(gemma_value, value))}]"
    return f'<|"|>{value}<|"|>' if isinstance(value, str) else to_json(value)


def dsml(name, arguments):
    values = "".join(
        f'<｜DSML｜ parameter name="{k}" string="{to_json(isinstance(v, str))}">'
        f"{_raw(v)}</｜DSML｜ parameter>\n"
        for k, v in arguments.items()
    )
    return f'<｜DSML｜ invoke name="{name}">\n{values}</｜DSML｜ invoke>\n'


def pythonic(name, arguments):
    return f"{name}({', '.join(f'{k}={v!r}' for k, v in arguments.items())})"


def invoke(name, arguments, prefix=""):
    values = "".join(
        f'<{prefix}parameter name="{k}">{_raw(v)}</{prefix}parameter>\n'
        for k, v in arguments.items()
    )
    return f'<{prefix}invoke name="{name}">\n{values}</{prefix}invoke>'


def named(name, arguments):
    return to_json({"name": name, "arguments": arguments})
