"""A model's image processor settings, checked at start-up."""

import json

import pytest

import tiny_tokenizers
from outrider_router.inputs.media.loading import load_layout
from outrider_router.inputs.tokenizer import ModelTokenizer
from outrider_runtime.errors import StartupError
from vision_models import QWEN_INFO, save_processor


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("resample", 3.0),
        ("max_pixels", "1280"),
        ("max_pixels", 0),
        ("do_normalize", "false"),
        ("do_resize", False),
        ("image_std", [0.5, 0, 0.5]),
        ("image_mean", [0.5, float("nan"), 0.5]),
        ("patch_size", 5),
    ],
)
def test_a_bad_value_stops_start_up_with_its_file_and_its_key(tmp_path, key, value):
    tiny_tokenizers.save(tiny_tokenizers.with_image_tokens(), tmp_path)
    save_processor("qwen2-vl", tmp_path)
    tokenizer, path = ModelTokenizer(tmp_path), tmp_path / "preprocessor_config.json"
    assert load_layout(QWEN_INFO, tmp_path, tokenizer).to_tokens(16, 16).token_count == 4

    path.write_text(json.dumps(json.loads(path.read_text()) | {key: value}))
    with pytest.raises(StartupError, match=f"preprocessor_config.json says: .*{key}"):
        load_layout(QWEN_INFO, tmp_path, tokenizer)
