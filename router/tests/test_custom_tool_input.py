"""A custom tool's input comes out of its JSON arguments unchanged, however they are split."""

import json

import pytest

from outrider_router.api.tools.custom_input import CustomInput

TEXT = '  a "b"\\n\\\n\t😀 é \\u0041 /😀😀'


def read(pieces):
    reader = CustomInput()
    streamed = "".join(map(reader.feed, pieces))
    rest = reader.finish()
    assert streamed + rest == reader.text
    return streamed, rest


@pytest.mark.parametrize("options", [{}, {"ensure_ascii": False}, {"indent": 2}])
def test_it_streams_at_every_split(options):
    arguments = json.dumps({"input": TEXT, "other": "x"}, **options)
    for at in range(len(arguments)):
        assert read([arguments[:at], arguments[at:]]) == (TEXT, "")
    assert read(arguments) == (TEXT, "")


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        ('{"note": 1, "input": "a"}', "a"),
        ('{"patch": "a"}', "a"),
        ('{"a": "1", "b": "2"}', '{"a": "1", "b": "2"}'),
        (r'{"input": "\ud83dx\ude00\ud83d\n\ud83d\u0041\ud83d"}', "�x��\n�A�"),
    ],
)
def test_other_arguments_lose_nothing_and_give_valid_text(arguments, text):
    assert "".join(read(arguments)) == "".join(read([arguments])) == text
