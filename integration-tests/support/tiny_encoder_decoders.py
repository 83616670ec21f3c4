"""Tiny configs of the native encoder-decoders. Their two stacks differ in every size that may."""

from tiny_tokenizers import EOS

_T5 = {
    "model_type": "t5",
    "d_model": 48,
    "d_kv": 16,
    "num_heads": 4,
    "d_ff": 80,
    "num_layers": 2,
    "num_decoder_layers": 3,
    "relative_attention_num_buckets": 12,
    "relative_attention_max_distance": 20,
    "decoder_start_token_id": 0,
}
_GATED = {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}
_STACKS = {
    "d_model": 64,
    "encoder_layers": 3,
    "decoder_layers": 2,
    "encoder_attention_heads": 2,
    "decoder_attention_heads": 4,
    "encoder_ffn_dim": 96,
    "decoder_ffn_dim": 80,
}
_BART = _STACKS | {"model_type": "bart", "scale_embedding": True, "decoder_start_token_id": EOS}
WHISPER_START, WHISPER_LANGUAGES, TRANSCRIBE, NO_TIMESTAMPS = 450, [451, 452, 453], 455, 459
_WHISPER = _STACKS | {
    "model_type": "whisper",
    "max_source_positions": 50,  # one second
    "max_target_positions": 128,
    "decoder_start_token_id": WHISPER_START,
    "begin_suppress_tokens": [7, EOS],
}
_HEADS_OF_64 = {"d_model": 256, "encoder_attention_heads": 4, "decoder_attention_heads": 4}

OF_TEXT = {
    "tiny-t5": _T5,
    "tiny-flan-t5": _T5 | _GATED,
    "tiny-mt5": _T5 | {"model_type": "mt5"},
    "tiny-bart": _BART,
}
OF_SPEECH = {"tiny-whisper": _WHISPER, "tiny-whisper-v3": _WHISPER | {"num_mel_bins": 128}}
REAL_HEADS = {
    "gpu-t5": _T5 | _GATED | {"d_model": 256, "d_kv": 64, "d_ff": 512},
    "gpu-bart": _BART | _HEADS_OF_64,
    "gpu-whisper": _WHISPER | _HEADS_OF_64 | {"num_mel_bins": 128},
}
ENCODER_DECODERS = OF_TEXT | OF_SPEECH | REAL_HEADS

WHISPER_GENERATION_CONFIG = {
    "_from_model_config": False,
    "is_multilingual": True,
    "lang_to_id": dict(zip(("<|en|>", "<|de|>", "<|fr|>"), WHISPER_LANGUAGES, strict=True)),
    "task_to_id": {"translate": TRANSCRIBE - 1, "transcribe": TRANSCRIBE},
    "no_timestamps_token_id": NO_TIMESTAMPS,
    "max_initial_timestamp_index": 5,
    "suppress_tokens": [*range(0, WHISPER_START, 3), *range(WHISPER_START, NO_TIMESTAMPS)],
}
