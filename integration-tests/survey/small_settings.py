"""The values that make transformers' configs small, by the setting's name."""

VOCAB_SIZE, LAYERS = 512, 4
LAYER_COUNTS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers")

_NAMES_BY_VALUE = {
    VOCAB_SIZE: """vocab_size decoder_vocab_size vocab_size_per_layer_input unpadded_vocab_size
        shape_vocab_size pronunciation_vocab_size encoder_hash_byte_group_vocab""",
    # Less than some steps' tokens, which a model must not count as positions.
    96: """max_position_embeddings n_positions n_ctx max_seq_len context_length
        max_target_positions original_max_position_embeddings""",
    # Widths
    80: """intermediate_size ffn_dim ffn_hidden_size decoder_ffn_dim encoder_ffn_dim dff dim_ff
        d_inner feed_forward_size dense_intermediate_size first_dense_intermediate_size
        intermediate_size_mlp mlp_only_intermediate_size""",
    64: """hidden_size d_model n_embd emb_dim embedding_dim word_embed_proj_dim lru_width
        adapter_in_dim adapter_input_size adapter_out_dim
        hidden_size_global ple_embed_dim mamba_d_ssm""",
    32: """moe_intermediate_size expert_ffn_hidden_size shared_expert_intermediate_size
        shared_experts_intermediate_size shared_intermediate_size embedding_size
        moe_shared_expert_intermediate_size input_embedding_size output_embedding_size
        kv_lora_rank q_lora_rank o_lora_rank index_head_dim indexer_head_dim
        pronunciation_embed_dim shape_embed_dim prompt_mid_dim""",
    24: "qk_head_dim",
    16: """head_dim d_head dim_head kv_channels attention_head_size qk_nope_head_dim v_head_dim
        swa_head_dim linear_head_dim linear_key_head_dim linear_value_head_dim mamba_d_head
        mamba_head_dim mamba_headdim mamba_d_state state_size ssm_state_size
        hidden_size_per_layer_input router_hidden_size query_pre_attn_scalar
        chunk_size mamba_chunk_size block_multiple_of index_n_heads indexer_n_heads""",
    8: """qk_rope_head_dim rotary_dim adapter_rank laurel_rank hc_lowrank mamba_dt_rank
        time_step_rank loop_gate_rank mamba_n_heads mamba_num_heads
        num_experts num_local_experts n_routed_experts moe_num_experts""",
    4: """num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads
        encoder_attention_heads num_decoder_attention_heads num_encoder_attention_heads
        swa_num_attention_heads linear_num_heads linear_num_value_heads zero_expert_num""",
    2: """num_key_value_heads num_kv_heads kv_n_heads swa_num_key_value_heads linear_num_key_heads
        num_experts_per_tok num_experts_per_token moe_k moe_topk moe_top_k n_group n_groups
        num_expert_group o_groups max_window_layers num_layers_per_stack depth num_blocks
        encoder_layers num_encoder_layers num_decoder_layers""",
    1: "topk_group first_k_dense_replace num_dense_layers num_kv_shared_layers",
    # Windows: shorter than the prompts, and no multiple of a page.
    21: """sliding_window sliding_window_size window_size attention_window_size keep_window_size
        local_attention_window_len index_topk rel_extent floor_scale log_scaling_n_floor""",
    42: "local_attention",
    40: "attention_chunk_size",
    1000: "ngram_vocab_size_base",
    # Caps that the tiny models' scores reach.
    5.0: "attn_logit_softcapping final_logit_softcapping logits_soft_cap",
}
SMALL = {name: value for value, names in _NAMES_BY_VALUE.items() for name in names.split()}
SMALL |= dict.fromkeys(LAYER_COUNTS, LAYERS) | {"is_decoder": True}
# Given even where the default is None or False.
IF_UNSET = {"is_decoder", "head_dim", "num_key_value_heads", "n_routed_experts"}
IF_UNSET |= {"num_experts_per_tok"}

_GEMMA4 = {"global_head_dim": 32}
_ASSISTANT = {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
_DOTS3 = {
    "head_dim": 24,
    **{f"swa_{name}": SMALL[name] for name in ("q_lora_rank", "kv_lora_rank", "v_head_dim")},
    "swa_num_attention_heads": 2,
    "swa_num_key_value_heads": 2,
    "swa_head_dim": 32,
    "swa_qk_nope_head_dim": 24,
}
_QWEN4 = {"indexer_budget": 24, "indexer_n_heads": 16, "indexer_head_dim": 32}
_QWEN4 |= {"indexer_kv_heads": 1, "indexer_compress_ratio": 4}
_ZAMBA_LAYERS = {"layers_block_type": ["linear_attention", "hybrid"] * 2}
_ALTERNATING = ["sliding_attention", "full_attention"]

# What a config cannot be made without.
REQUIRED = {
    "gemma4_assistant": {"text_config": _ASSISTANT | {"model_type": "gemma4_text"}},
}
# What a default config lacks, or what depends on the sizes above.
BY_MODEL = {
    "bamba": {"attn_layer_indices": [1]},
    "cohere_compass_text": {
        "layer_types": _ALTERNATING * 2,
        "rope_parameters": {
            kind: {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}
            for kind in _ALTERNATING
        },
    },
    "dbrx": {"attn_config": {"rope_theta": 100.0, "clip_qkv": 2.0}},
    # It keeps the keys with the best scores, and chooses at random among repeats of a token.
    "doge": {"keep_window_size": 96},
    "dory": {"n_input_layers": 1, "n_recurrent_layers": 2, "n_output_layers": 1},
    "dots1": {"n_shared_experts": 1},
    "dots3_note": {"text_config": _DOTS3},
    "dots3_note_text": _DOTS3,
    "falcon_h1": {"mamba_d_ssm": 128},
    "gemma4": {"text_config": _GEMMA4},
    "gemma4_assistant": {"text_config": _GEMMA4 | _ASSISTANT | {"num_kv_shared_layers": LAYERS}},
    "gemma4_text": _GEMMA4,
    "gemma4_unified": {"text_config": _GEMMA4},
    "gemma4_unified_assistant": {"text_config": _GEMMA4 | {"num_kv_shared_layers": LAYERS}},
    "gemma4_unified_text": _GEMMA4,
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"] * 2},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {
        "index_num_heads": 2,
        "index_layers": None,
        "kv_source_layers": None,
        "index_topk": 32,
        "index_num_local_tokens": 16,
        "index_pool_size": 64,
    },
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2, "full_attn_idxs": None},
    "longcat_flash": {"head_dim": 8, "num_layers": 2},
    "mamba2": {"num_heads": 8},
    "minimax_m3_vl_text": {
        "layer_types": ["full_attention", "indexed_attention"] * 2,
        "index_n_heads": 2,
        "index_block_size": 8,
        "index_topk_blocks": 3,
    },
    "qwen4_exp": {"text_config": _QWEN4},
    "qwen4_exp_text": _QWEN4,
    "reformer": {
        "axial_pos_embds_dim": [16, 48],
        "axial_pos_shape": [8, 12],
        "local_attn_chunk_length": 16,
        "attn_layers": ["local", "local"],  # the other kind hashes at random
    },
    "xlm": {"causal": True},
    "xmod": {"default_language": "en_XX"},
    "zamba": _ZAMBA_LAYERS | {"attention_hidden_size": 128, "attention_head_dim": 32},
    # transformers applies this minimum to a prompt, but not to the tokens that it decodes.
    "zamba2": {"time_step_min": 1e-9, "time_step_floor": 0.05},
    "zaya": {"num_experts_per_tok": 1},
}
