"""What a client reads, when the model's tokens are forced."""

import pytest
from transformers import AutoTokenizer

from tiny_tokenizers import BOS, END, EOS


def test_characters_split_across_tokens_arrive_whole(either_router):
    token_ids = either_router.force("🦉 ñu 森")
    assert len(token_ids) > len("🦉 ñu 森")
    assert either_router.four_ways() == (("🦉 ñu 森", "length"),) * 2


def test_ending_in_the_middle_of_a_character_is_no_error(either_router):
    either_router.force("🦉")
    assert either_router.four_ways(max_tokens=1) == (("\ufffd", "length"),) * 2


def test_the_first_space_is_kept(either_router):
    either_router.force(" black pepper")
    assert either_router.four_ways("Salt and") == ((" black pepper", "length"),) * 2


@pytest.mark.parametrize(
    ("stop", "kept", "cut"),
    [
        (["th ea"], " north south ea", " north sou"),
        (["out"], " north sout", " north s"),
        (["west", "h s"], " north s", " nort"),
        ([" "], " ", ""),
    ],
)
def test_a_stop_string_is_found_within_and_across_tokens(either_router, stop, kept, cut):
    either_router.force(" north south east west")
    assert either_router.four_ways(stop=stop, max_tokens=50) == (
        (kept, "stop_sequence"),
        (cut, "stop"),
    )


def test_a_stop_string_that_never_completes_loses_no_text(either_router):
    either_router.force(" north south")
    assert either_router.four_ways(stop=["south pole"]) == ((" north south", "length"),) * 2


def test_a_stop_string_in_the_prompt_or_across_its_end_does_not_stop(router):
    router.force(" black pepper")
    assert router.four_ways("Salt and", stop=["Salt", "and black"])[1] == (
        " black pepper",
        "length",
    )


def test_a_special_token_can_be_a_stop_string(router):
    router.force(" north").extend([BOS, 30])
    assert router.four_ways(stop=["<s>"]) == ((" north", "stop_sequence"), (" north", "stop"))


@pytest.mark.parametrize("name", ["</s>", "<|end|>", "Z"])
def test_every_listed_eos_id_and_the_tokenizers_own_end_the_output(either_router, name):
    either_router.force(" north").extend([either_router.tokenizer.token_to_id(name), 30])
    assert either_router.four_ways() == ((" north", "eos_token"), (" north", "stop"))
    details = either_router.ok("/generate", inputs="A", parameters={"details": True})["details"]
    assert (details["tokens"][-1]["text"], details["tokens"][-1]["special"]) == (name, True)


def test_eos_in_the_last_place_is_length_for_tgi_and_stop_for_openai(router):
    router.force(" north").append(EOS)
    assert router.four_ways() == ((" north", "length"), (" north", "stop"))


def test_ignore_eos_goes_on_to_the_limit(router):
    router.force(" north").append(END)
    answer = router.ok("/v1/completions", prompt="A", max_tokens=6, ignore_eos=True)
    assert answer["choices"][0]["text"] == " north" * 3
    assert answer["usage"]["completion_tokens"] == 6


@pytest.mark.parametrize("prompt", ["Salt \ufffd", "\ufffd" * 40, "Salt 🦉"])
def test_the_output_holds_none_of_the_prompt(either_router, prompt):
    either_router.force(" north")
    assert either_router.four_ways(prompt) == ((" north", "length"),) * 2


def test_prompt_ids_that_end_in_the_middle_of_a_character_are_not_echoed(either_router):
    prompt = either_router.tokenizer.encode("Salt 🦉").ids[:-1]
    either_router.force(" north")
    answer = either_router.ok("/v1/completions", prompt=prompt, max_tokens=1)
    assert answer["choices"][0]["text"] == " north"


def test_invalid_bytes_are_not_held_without_limit(either_router):
    del either_router.force("🦉")[1:]  # the character's first byte, again and again
    events = either_router.events(
        "/generate_stream", inputs="A", parameters={"max_new_tokens": 3000}
    )
    texts = [event["token"]["text"] for event in events]
    assert texts == ["", *["\ufffd"] * 2998, "\ufffd\ufffd"]


def test_a_chat_gets_one_bos_and_a_plain_prompt_gets_its_own(either_router):
    either_router.force(" north")
    reference = AutoTokenizer.from_pretrained(either_router.folder)
    messages = [{"role": "user", "content": "Hey"}]
    expected = reference.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    either_router.ok("/v1/chat/completions", messages=messages, max_tokens=1)
    assert list(either_router.shard.last_row.token_ids) == expected
    assert expected.count(BOS) == 1

    either_router.four_ways("Hey")
    assert list(either_router.shard.last_row.token_ids) == reference("Hey")["input_ids"]
    assert either_router.shard.last_row.token_ids[0] == BOS

    either_router.ok("/v1/completions", prompt=[7, 8], max_tokens=1)
    assert list(either_router.shard.last_row.token_ids) == [7, 8]


def test_line_breaks_in_the_output_cannot_forge_events(router):
    text = "\n\ndata: [DONE]\r\n\r\n\u2028"
    router.force(text)
    assert router.four_ways() == ((text, "length"),) * 2
