from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class InfoRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class InfoResponse(_message.Message):
    __slots__ = ("rank", "world_size", "device", "dtype", "attention", "vocab_size", "max_positions", "cache_groups", "epoch", "device_name", "checkpoint", "draft_tokens", "drafter", "fixed_acceptance_length", "tier", "tier_reason", "rope_switch", "is_encoder_decoder", "deterministic", "is_context_extended", "quantization", "kv_cache_dtype", "adapters", "adapter_slots", "loads_adapters", "vision", "no_vision_reason", "stage_count", "version", "pooling", "encoder")
    RANK_FIELD_NUMBER: _ClassVar[int]
    WORLD_SIZE_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    ATTENTION_FIELD_NUMBER: _ClassVar[int]
    VOCAB_SIZE_FIELD_NUMBER: _ClassVar[int]
    MAX_POSITIONS_FIELD_NUMBER: _ClassVar[int]
    CACHE_GROUPS_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    DEVICE_NAME_FIELD_NUMBER: _ClassVar[int]
    CHECKPOINT_FIELD_NUMBER: _ClassVar[int]
    DRAFT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    DRAFTER_FIELD_NUMBER: _ClassVar[int]
    FIXED_ACCEPTANCE_LENGTH_FIELD_NUMBER: _ClassVar[int]
    TIER_FIELD_NUMBER: _ClassVar[int]
    TIER_REASON_FIELD_NUMBER: _ClassVar[int]
    ROPE_SWITCH_FIELD_NUMBER: _ClassVar[int]
    IS_ENCODER_DECODER_FIELD_NUMBER: _ClassVar[int]
    DETERMINISTIC_FIELD_NUMBER: _ClassVar[int]
    IS_CONTEXT_EXTENDED_FIELD_NUMBER: _ClassVar[int]
    QUANTIZATION_FIELD_NUMBER: _ClassVar[int]
    KV_CACHE_DTYPE_FIELD_NUMBER: _ClassVar[int]
    ADAPTERS_FIELD_NUMBER: _ClassVar[int]
    ADAPTER_SLOTS_FIELD_NUMBER: _ClassVar[int]
    LOADS_ADAPTERS_FIELD_NUMBER: _ClassVar[int]
    VISION_FIELD_NUMBER: _ClassVar[int]
    NO_VISION_REASON_FIELD_NUMBER: _ClassVar[int]
    STAGE_COUNT_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    POOLING_FIELD_NUMBER: _ClassVar[int]
    ENCODER_FIELD_NUMBER: _ClassVar[int]
    rank: int
    world_size: int
    device: str
    dtype: str
    attention: str
    vocab_size: int
    max_positions: int
    cache_groups: _containers.RepeatedCompositeFieldContainer[CacheGroup]
    epoch: int
    device_name: str
    checkpoint: str
    draft_tokens: int
    drafter: str
    fixed_acceptance_length: float
    tier: str
    tier_reason: str
    rope_switch: RopeSwitch
    is_encoder_decoder: bool
    deterministic: bool
    is_context_extended: bool
    quantization: str
    kv_cache_dtype: str
    adapters: _containers.RepeatedCompositeFieldContainer[Adapter]
    adapter_slots: int
    loads_adapters: bool
    vision: VisionInfo
    no_vision_reason: str
    stage_count: int
    version: str
    pooling: PoolingInfo
    encoder: EncoderInfo
    def __init__(self, rank: _Optional[int] = ..., world_size: _Optional[int] = ..., device: _Optional[str] = ..., dtype: _Optional[str] = ..., attention: _Optional[str] = ..., vocab_size: _Optional[int] = ..., max_positions: _Optional[int] = ..., cache_groups: _Optional[_Iterable[_Union[CacheGroup, _Mapping]]] = ..., epoch: _Optional[int] = ..., device_name: _Optional[str] = ..., checkpoint: _Optional[str] = ..., draft_tokens: _Optional[int] = ..., drafter: _Optional[str] = ..., fixed_acceptance_length: _Optional[float] = ..., tier: _Optional[str] = ..., tier_reason: _Optional[str] = ..., rope_switch: _Optional[_Union[RopeSwitch, _Mapping]] = ..., is_encoder_decoder: _Optional[bool] = ..., deterministic: _Optional[bool] = ..., is_context_extended: _Optional[bool] = ..., quantization: _Optional[str] = ..., kv_cache_dtype: _Optional[str] = ..., adapters: _Optional[_Iterable[_Union[Adapter, _Mapping]]] = ..., adapter_slots: _Optional[int] = ..., loads_adapters: _Optional[bool] = ..., vision: _Optional[_Union[VisionInfo, _Mapping]] = ..., no_vision_reason: _Optional[str] = ..., stage_count: _Optional[int] = ..., version: _Optional[str] = ..., pooling: _Optional[_Union[PoolingInfo, _Mapping]] = ..., encoder: _Optional[_Union[EncoderInfo, _Mapping]] = ...) -> None: ...

class EncoderInfo(_message.Message):
    __slots__ = ("audio_samples", "audio_tokens", "decoder_start_ids")
    AUDIO_SAMPLES_FIELD_NUMBER: _ClassVar[int]
    AUDIO_TOKENS_FIELD_NUMBER: _ClassVar[int]
    DECODER_START_IDS_FIELD_NUMBER: _ClassVar[int]
    audio_samples: int
    audio_tokens: int
    decoder_start_ids: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, audio_samples: _Optional[int] = ..., audio_tokens: _Optional[int] = ..., decoder_start_ids: _Optional[_Iterable[int]] = ...) -> None: ...

class PoolingInfo(_message.Message):
    __slots__ = ("task", "activation", "output_size", "labels", "is_encoder", "modes", "max_tokens", "prompts", "default_prompt_name", "excludes_prompt", "lower_case", "is_regression", "token_types", "uses_chat_template", "adds_generation_prompt", "chat_template", "pad_token_id", "required_token_id", "padded_tokens")
    class Task(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        TASK_UNSPECIFIED: _ClassVar[PoolingInfo.Task]
        TASK_EMBED: _ClassVar[PoolingInfo.Task]
        TASK_CLASSIFY: _ClassVar[PoolingInfo.Task]
    TASK_UNSPECIFIED: PoolingInfo.Task
    TASK_EMBED: PoolingInfo.Task
    TASK_CLASSIFY: PoolingInfo.Task
    class Activation(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        ACTIVATION_NONE: _ClassVar[PoolingInfo.Activation]
        ACTIVATION_NORMALIZE: _ClassVar[PoolingInfo.Activation]
        ACTIVATION_SIGMOID: _ClassVar[PoolingInfo.Activation]
        ACTIVATION_SOFTMAX: _ClassVar[PoolingInfo.Activation]
        ACTIVATION_TANH: _ClassVar[PoolingInfo.Activation]
    ACTIVATION_NONE: PoolingInfo.Activation
    ACTIVATION_NORMALIZE: PoolingInfo.Activation
    ACTIVATION_SIGMOID: PoolingInfo.Activation
    ACTIVATION_SOFTMAX: PoolingInfo.Activation
    ACTIVATION_TANH: PoolingInfo.Activation
    class PromptsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    TASK_FIELD_NUMBER: _ClassVar[int]
    ACTIVATION_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_SIZE_FIELD_NUMBER: _ClassVar[int]
    LABELS_FIELD_NUMBER: _ClassVar[int]
    IS_ENCODER_FIELD_NUMBER: _ClassVar[int]
    MODES_FIELD_NUMBER: _ClassVar[int]
    MAX_TOKENS_FIELD_NUMBER: _ClassVar[int]
    PROMPTS_FIELD_NUMBER: _ClassVar[int]
    DEFAULT_PROMPT_NAME_FIELD_NUMBER: _ClassVar[int]
    EXCLUDES_PROMPT_FIELD_NUMBER: _ClassVar[int]
    LOWER_CASE_FIELD_NUMBER: _ClassVar[int]
    IS_REGRESSION_FIELD_NUMBER: _ClassVar[int]
    TOKEN_TYPES_FIELD_NUMBER: _ClassVar[int]
    USES_CHAT_TEMPLATE_FIELD_NUMBER: _ClassVar[int]
    ADDS_GENERATION_PROMPT_FIELD_NUMBER: _ClassVar[int]
    CHAT_TEMPLATE_FIELD_NUMBER: _ClassVar[int]
    PAD_TOKEN_ID_FIELD_NUMBER: _ClassVar[int]
    REQUIRED_TOKEN_ID_FIELD_NUMBER: _ClassVar[int]
    PADDED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    task: PoolingInfo.Task
    activation: PoolingInfo.Activation
    output_size: int
    labels: _containers.RepeatedScalarFieldContainer[str]
    is_encoder: bool
    modes: _containers.RepeatedScalarFieldContainer[str]
    max_tokens: int
    prompts: _containers.ScalarMap[str, str]
    default_prompt_name: str
    excludes_prompt: bool
    lower_case: bool
    is_regression: bool
    token_types: int
    uses_chat_template: bool
    adds_generation_prompt: bool
    chat_template: str
    pad_token_id: int
    required_token_id: int
    padded_tokens: int
    def __init__(self, task: _Optional[_Union[PoolingInfo.Task, str]] = ..., activation: _Optional[_Union[PoolingInfo.Activation, str]] = ..., output_size: _Optional[int] = ..., labels: _Optional[_Iterable[str]] = ..., is_encoder: _Optional[bool] = ..., modes: _Optional[_Iterable[str]] = ..., max_tokens: _Optional[int] = ..., prompts: _Optional[_Mapping[str, str]] = ..., default_prompt_name: _Optional[str] = ..., excludes_prompt: _Optional[bool] = ..., lower_case: _Optional[bool] = ..., is_regression: _Optional[bool] = ..., token_types: _Optional[int] = ..., uses_chat_template: _Optional[bool] = ..., adds_generation_prompt: _Optional[bool] = ..., chat_template: _Optional[str] = ..., pad_token_id: _Optional[int] = ..., required_token_id: _Optional[int] = ..., padded_tokens: _Optional[int] = ...) -> None: ...

class VisionInfo(_message.Message):
    __slots__ = ("family", "image_token_id", "video_token_id", "audio_token_id", "audio", "frame_token_ids", "tile_pixels", "tile_tokens", "token_pixels", "attends_both_ways", "tile_frames", "positions_per_second", "processor")
    FAMILY_FIELD_NUMBER: _ClassVar[int]
    IMAGE_TOKEN_ID_FIELD_NUMBER: _ClassVar[int]
    VIDEO_TOKEN_ID_FIELD_NUMBER: _ClassVar[int]
    AUDIO_TOKEN_ID_FIELD_NUMBER: _ClassVar[int]
    AUDIO_FIELD_NUMBER: _ClassVar[int]
    FRAME_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    TILE_PIXELS_FIELD_NUMBER: _ClassVar[int]
    TILE_TOKENS_FIELD_NUMBER: _ClassVar[int]
    TOKEN_PIXELS_FIELD_NUMBER: _ClassVar[int]
    ATTENDS_BOTH_WAYS_FIELD_NUMBER: _ClassVar[int]
    TILE_FRAMES_FIELD_NUMBER: _ClassVar[int]
    POSITIONS_PER_SECOND_FIELD_NUMBER: _ClassVar[int]
    PROCESSOR_FIELD_NUMBER: _ClassVar[int]
    family: str
    image_token_id: int
    video_token_id: int
    audio_token_id: int
    audio: AudioInfo
    frame_token_ids: _containers.RepeatedScalarFieldContainer[int]
    tile_pixels: int
    tile_tokens: int
    token_pixels: int
    attends_both_ways: bool
    tile_frames: int
    positions_per_second: float
    processor: ProcessorInfo
    def __init__(self, family: _Optional[str] = ..., image_token_id: _Optional[int] = ..., video_token_id: _Optional[int] = ..., audio_token_id: _Optional[int] = ..., audio: _Optional[_Union[AudioInfo, _Mapping]] = ..., frame_token_ids: _Optional[_Iterable[int]] = ..., tile_pixels: _Optional[int] = ..., tile_tokens: _Optional[int] = ..., token_pixels: _Optional[int] = ..., attends_both_ways: _Optional[bool] = ..., tile_frames: _Optional[int] = ..., positions_per_second: _Optional[float] = ..., processor: _Optional[_Union[ProcessorInfo, _Mapping]] = ...) -> None: ...

class ProcessorInfo(_message.Message):
    __slots__ = ("needs_torch", "placeholder", "max_tokens", "tiles_only_lone_pictures", "after_pictures", "after_prompt", "adds_special_tokens", "max_bidirectional_tokens")
    NEEDS_TORCH_FIELD_NUMBER: _ClassVar[int]
    PLACEHOLDER_FIELD_NUMBER: _ClassVar[int]
    MAX_TOKENS_FIELD_NUMBER: _ClassVar[int]
    TILES_ONLY_LONE_PICTURES_FIELD_NUMBER: _ClassVar[int]
    AFTER_PICTURES_FIELD_NUMBER: _ClassVar[int]
    AFTER_PROMPT_FIELD_NUMBER: _ClassVar[int]
    ADDS_SPECIAL_TOKENS_FIELD_NUMBER: _ClassVar[int]
    MAX_BIDIRECTIONAL_TOKENS_FIELD_NUMBER: _ClassVar[int]
    needs_torch: bool
    placeholder: str
    max_tokens: int
    tiles_only_lone_pictures: bool
    after_pictures: str
    after_prompt: str
    adds_special_tokens: bool
    max_bidirectional_tokens: int
    def __init__(self, needs_torch: _Optional[bool] = ..., placeholder: _Optional[str] = ..., max_tokens: _Optional[int] = ..., tiles_only_lone_pictures: _Optional[bool] = ..., after_pictures: _Optional[str] = ..., after_prompt: _Optional[str] = ..., adds_special_tokens: _Optional[bool] = ..., max_bidirectional_tokens: _Optional[int] = ...) -> None: ...

class AudioInfo(_message.Message):
    __slots__ = ("window_samples", "token_samples", "frame_token_ids")
    WINDOW_SAMPLES_FIELD_NUMBER: _ClassVar[int]
    TOKEN_SAMPLES_FIELD_NUMBER: _ClassVar[int]
    FRAME_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    window_samples: int
    token_samples: int
    frame_token_ids: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, window_samples: _Optional[int] = ..., token_samples: _Optional[int] = ..., frame_token_ids: _Optional[_Iterable[int]] = ...) -> None: ...

class Array(_message.Message):
    __slots__ = ("content", "shape", "dtype")
    CONTENT_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    content: bytes
    shape: _containers.RepeatedScalarFieldContainer[int]
    dtype: str
    def __init__(self, content: _Optional[bytes] = ..., shape: _Optional[_Iterable[int]] = ..., dtype: _Optional[str] = ...) -> None: ...

class Media(_message.Message):
    __slots__ = ("name", "epoch", "pixels", "shape", "scales", "offsets", "order", "modality", "tensors", "kept_features")
    class TensorsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Array
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Array, _Mapping]] = ...) -> None: ...
    NAME_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    PIXELS_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    SCALES_FIELD_NUMBER: _ClassVar[int]
    OFFSETS_FIELD_NUMBER: _ClassVar[int]
    ORDER_FIELD_NUMBER: _ClassVar[int]
    MODALITY_FIELD_NUMBER: _ClassVar[int]
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    KEPT_FEATURES_FIELD_NUMBER: _ClassVar[int]
    name: str
    epoch: int
    pixels: bytes
    shape: _containers.RepeatedScalarFieldContainer[int]
    scales: _containers.RepeatedScalarFieldContainer[float]
    offsets: _containers.RepeatedScalarFieldContainer[float]
    order: _containers.RepeatedScalarFieldContainer[int]
    modality: str
    tensors: _containers.MessageMap[str, Array]
    kept_features: int
    def __init__(self, name: _Optional[str] = ..., epoch: _Optional[int] = ..., pixels: _Optional[bytes] = ..., shape: _Optional[_Iterable[int]] = ..., scales: _Optional[_Iterable[float]] = ..., offsets: _Optional[_Iterable[float]] = ..., order: _Optional[_Iterable[int]] = ..., modality: _Optional[str] = ..., tensors: _Optional[_Mapping[str, Array]] = ..., kept_features: _Optional[int] = ...) -> None: ...

class PutMediaResponse(_message.Message):
    __slots__ = ("cost",)
    COST_FIELD_NUMBER: _ClassVar[int]
    cost: int
    def __init__(self, cost: _Optional[int] = ...) -> None: ...

class Adapters(_message.Message):
    __slots__ = ("adapters",)
    ADAPTERS_FIELD_NUMBER: _ClassVar[int]
    adapters: _containers.RepeatedCompositeFieldContainer[Adapter]
    def __init__(self, adapters: _Optional[_Iterable[_Union[Adapter, _Mapping]]] = ...) -> None: ...

class Adapter(_message.Message):
    __slots__ = ("name", "source", "digest", "error")
    NAME_FIELD_NUMBER: _ClassVar[int]
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    name: str
    source: str
    digest: str
    error: str
    def __init__(self, name: _Optional[str] = ..., source: _Optional[str] = ..., digest: _Optional[str] = ..., error: _Optional[str] = ...) -> None: ...

class RopeSwitch(_message.Message):
    __slots__ = ("tokens", "by_prompt")
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    BY_PROMPT_FIELD_NUMBER: _ClassVar[int]
    tokens: int
    by_prompt: bool
    def __init__(self, tokens: _Optional[int] = ..., by_prompt: _Optional[bool] = ...) -> None: ...

class CacheGroup(_message.Message):
    __slots__ = ("kind", "page_tokens", "window_tokens", "is_chunked")
    class Kind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        KIND_UNSPECIFIED: _ClassVar[CacheGroup.Kind]
        KIND_FULL: _ClassVar[CacheGroup.Kind]
        KIND_WINDOW: _ClassVar[CacheGroup.Kind]
        KIND_STATE: _ClassVar[CacheGroup.Kind]
        KIND_PRIVATE: _ClassVar[CacheGroup.Kind]
        KIND_CROSS: _ClassVar[CacheGroup.Kind]
    KIND_UNSPECIFIED: CacheGroup.Kind
    KIND_FULL: CacheGroup.Kind
    KIND_WINDOW: CacheGroup.Kind
    KIND_STATE: CacheGroup.Kind
    KIND_PRIVATE: CacheGroup.Kind
    KIND_CROSS: CacheGroup.Kind
    KIND_FIELD_NUMBER: _ClassVar[int]
    PAGE_TOKENS_FIELD_NUMBER: _ClassVar[int]
    WINDOW_TOKENS_FIELD_NUMBER: _ClassVar[int]
    IS_CHUNKED_FIELD_NUMBER: _ClassVar[int]
    kind: CacheGroup.Kind
    page_tokens: int
    window_tokens: int
    is_chunked: bool
    def __init__(self, kind: _Optional[_Union[CacheGroup.Kind, str]] = ..., page_tokens: _Optional[int] = ..., window_tokens: _Optional[int] = ..., is_chunked: _Optional[bool] = ...) -> None: ...

class WarmupRequest(_message.Message):
    __slots__ = ("max_rows", "max_total_tokens", "max_prefill_tokens", "max_cache_tokens", "grammar_vocabulary", "image_cache_tokens", "max_image_tokens", "max_item_tokens")
    class MaxItemTokensEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    MAX_ROWS_FIELD_NUMBER: _ClassVar[int]
    MAX_TOTAL_TOKENS_FIELD_NUMBER: _ClassVar[int]
    MAX_PREFILL_TOKENS_FIELD_NUMBER: _ClassVar[int]
    MAX_CACHE_TOKENS_FIELD_NUMBER: _ClassVar[int]
    GRAMMAR_VOCABULARY_FIELD_NUMBER: _ClassVar[int]
    IMAGE_CACHE_TOKENS_FIELD_NUMBER: _ClassVar[int]
    MAX_IMAGE_TOKENS_FIELD_NUMBER: _ClassVar[int]
    MAX_ITEM_TOKENS_FIELD_NUMBER: _ClassVar[int]
    max_rows: int
    max_total_tokens: int
    max_prefill_tokens: int
    max_cache_tokens: int
    grammar_vocabulary: GrammarVocabulary
    image_cache_tokens: int
    max_image_tokens: int
    max_item_tokens: _containers.ScalarMap[str, int]
    def __init__(self, max_rows: _Optional[int] = ..., max_total_tokens: _Optional[int] = ..., max_prefill_tokens: _Optional[int] = ..., max_cache_tokens: _Optional[int] = ..., grammar_vocabulary: _Optional[_Union[GrammarVocabulary, _Mapping]] = ..., image_cache_tokens: _Optional[int] = ..., max_image_tokens: _Optional[int] = ..., max_item_tokens: _Optional[_Mapping[str, int]] = ...) -> None: ...

class GrammarVocabulary(_message.Message):
    __slots__ = ("tokenizer_json", "eos_token_ids", "vocab_size")
    TOKENIZER_JSON_FIELD_NUMBER: _ClassVar[int]
    EOS_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    VOCAB_SIZE_FIELD_NUMBER: _ClassVar[int]
    tokenizer_json: str
    eos_token_ids: _containers.RepeatedScalarFieldContainer[int]
    vocab_size: int
    def __init__(self, tokenizer_json: _Optional[str] = ..., eos_token_ids: _Optional[_Iterable[int]] = ..., vocab_size: _Optional[int] = ...) -> None: ...

class PrepareGrammarRequest(_message.Message):
    __slots__ = ("grammar",)
    GRAMMAR_FIELD_NUMBER: _ClassVar[int]
    grammar: str
    def __init__(self, grammar: _Optional[str] = ...) -> None: ...

class PrepareGrammarResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class WarmupResponse(_message.Message):
    __slots__ = ("page_counts", "max_prefill_tokens", "costs", "draft_costs", "host_page_counts", "shared_pool")
    PAGE_COUNTS_FIELD_NUMBER: _ClassVar[int]
    MAX_PREFILL_TOKENS_FIELD_NUMBER: _ClassVar[int]
    COSTS_FIELD_NUMBER: _ClassVar[int]
    DRAFT_COSTS_FIELD_NUMBER: _ClassVar[int]
    HOST_PAGE_COUNTS_FIELD_NUMBER: _ClassVar[int]
    SHARED_POOL_FIELD_NUMBER: _ClassVar[int]
    page_counts: _containers.RepeatedScalarFieldContainer[int]
    max_prefill_tokens: int
    costs: StepCosts
    draft_costs: _containers.RepeatedCompositeFieldContainer[DraftCost]
    host_page_counts: _containers.RepeatedScalarFieldContainer[int]
    shared_pool: SharedPool
    def __init__(self, page_counts: _Optional[_Iterable[int]] = ..., max_prefill_tokens: _Optional[int] = ..., costs: _Optional[_Union[StepCosts, _Mapping]] = ..., draft_costs: _Optional[_Iterable[_Union[DraftCost, _Mapping]]] = ..., host_page_counts: _Optional[_Iterable[int]] = ..., shared_pool: _Optional[_Union[SharedPool, _Mapping]] = ...) -> None: ...

class SharedPool(_message.Message):
    __slots__ = ("run_count", "groups")
    RUN_COUNT_FIELD_NUMBER: _ClassVar[int]
    GROUPS_FIELD_NUMBER: _ClassVar[int]
    run_count: int
    groups: _containers.RepeatedCompositeFieldContainer[RunLayout]
    def __init__(self, run_count: _Optional[int] = ..., groups: _Optional[_Iterable[_Union[RunLayout, _Mapping]]] = ...) -> None: ...

class RunLayout(_message.Message):
    __slots__ = ("first_pages", "stride", "min_runs")
    FIRST_PAGES_FIELD_NUMBER: _ClassVar[int]
    STRIDE_FIELD_NUMBER: _ClassVar[int]
    MIN_RUNS_FIELD_NUMBER: _ClassVar[int]
    first_pages: _containers.RepeatedScalarFieldContainer[int]
    stride: int
    min_runs: int
    def __init__(self, first_pages: _Optional[_Iterable[int]] = ..., stride: _Optional[int] = ..., min_runs: _Optional[int] = ...) -> None: ...

class DraftCost(_message.Message):
    __slots__ = ("draft_tokens", "rows", "seconds", "host_wait_seconds", "beside_prefill")
    DRAFT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    HOST_WAIT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    BESIDE_PREFILL_FIELD_NUMBER: _ClassVar[int]
    draft_tokens: int
    rows: _containers.RepeatedScalarFieldContainer[int]
    seconds: _containers.RepeatedScalarFieldContainer[float]
    host_wait_seconds: float
    beside_prefill: bool
    def __init__(self, draft_tokens: _Optional[int] = ..., rows: _Optional[_Iterable[int]] = ..., seconds: _Optional[_Iterable[float]] = ..., host_wait_seconds: _Optional[float] = ..., beside_prefill: _Optional[bool] = ...) -> None: ...

class StepCosts(_message.Message):
    __slots__ = ("pass_seconds", "decode_key_seconds", "shared_key_seconds", "window_key_seconds", "window_tokens", "prefill_token_seconds", "prefill_key_seconds", "score_token_seconds", "encoder_token_seconds", "shares_cores")
    PASS_SECONDS_FIELD_NUMBER: _ClassVar[int]
    DECODE_KEY_SECONDS_FIELD_NUMBER: _ClassVar[int]
    SHARED_KEY_SECONDS_FIELD_NUMBER: _ClassVar[int]
    WINDOW_KEY_SECONDS_FIELD_NUMBER: _ClassVar[int]
    WINDOW_TOKENS_FIELD_NUMBER: _ClassVar[int]
    PREFILL_TOKEN_SECONDS_FIELD_NUMBER: _ClassVar[int]
    PREFILL_KEY_SECONDS_FIELD_NUMBER: _ClassVar[int]
    SCORE_TOKEN_SECONDS_FIELD_NUMBER: _ClassVar[int]
    ENCODER_TOKEN_SECONDS_FIELD_NUMBER: _ClassVar[int]
    SHARES_CORES_FIELD_NUMBER: _ClassVar[int]
    pass_seconds: float
    decode_key_seconds: float
    shared_key_seconds: float
    window_key_seconds: float
    window_tokens: int
    prefill_token_seconds: float
    prefill_key_seconds: float
    score_token_seconds: float
    encoder_token_seconds: float
    shares_cores: bool
    def __init__(self, pass_seconds: _Optional[float] = ..., decode_key_seconds: _Optional[float] = ..., shared_key_seconds: _Optional[float] = ..., window_key_seconds: _Optional[float] = ..., window_tokens: _Optional[int] = ..., prefill_token_seconds: _Optional[float] = ..., prefill_key_seconds: _Optional[float] = ..., score_token_seconds: _Optional[float] = ..., encoder_token_seconds: _Optional[float] = ..., shares_cores: _Optional[bool] = ...) -> None: ...

class ProfileRequest(_message.Message):
    __slots__ = ("seconds",)
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    seconds: float
    def __init__(self, seconds: _Optional[float] = ...) -> None: ...

class ProfileResponse(_message.Message):
    __slots__ = ("path",)
    PATH_FIELD_NUMBER: _ClassVar[int]
    path: str
    def __init__(self, path: _Optional[str] = ...) -> None: ...

class Step(_message.Message):
    __slots__ = ("epoch", "id", "resizes", "transfers", "page_copies", "dropped_media", "encodes", "released_rows", "new_rows", "new_pages", "encoder_runs", "prefill", "decode", "sequences")
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    RESIZES_FIELD_NUMBER: _ClassVar[int]
    TRANSFERS_FIELD_NUMBER: _ClassVar[int]
    PAGE_COPIES_FIELD_NUMBER: _ClassVar[int]
    DROPPED_MEDIA_FIELD_NUMBER: _ClassVar[int]
    ENCODES_FIELD_NUMBER: _ClassVar[int]
    RELEASED_ROWS_FIELD_NUMBER: _ClassVar[int]
    NEW_ROWS_FIELD_NUMBER: _ClassVar[int]
    NEW_PAGES_FIELD_NUMBER: _ClassVar[int]
    ENCODER_RUNS_FIELD_NUMBER: _ClassVar[int]
    PREFILL_FIELD_NUMBER: _ClassVar[int]
    DECODE_FIELD_NUMBER: _ClassVar[int]
    SEQUENCES_FIELD_NUMBER: _ClassVar[int]
    epoch: int
    id: int
    resizes: _containers.RepeatedCompositeFieldContainer[Resize]
    transfers: _containers.RepeatedCompositeFieldContainer[Transfer]
    page_copies: _containers.RepeatedCompositeFieldContainer[PageCopy]
    dropped_media: _containers.RepeatedScalarFieldContainer[str]
    encodes: _containers.RepeatedCompositeFieldContainer[Encode]
    released_rows: _containers.RepeatedScalarFieldContainer[int]
    new_rows: _containers.RepeatedCompositeFieldContainer[NewRow]
    new_pages: _containers.RepeatedCompositeFieldContainer[NewPages]
    encoder_runs: _containers.RepeatedCompositeFieldContainer[EncoderRun]
    prefill: Prefill
    decode: Decode
    sequences: Sequences
    def __init__(self, epoch: _Optional[int] = ..., id: _Optional[int] = ..., resizes: _Optional[_Iterable[_Union[Resize, _Mapping]]] = ..., transfers: _Optional[_Iterable[_Union[Transfer, _Mapping]]] = ..., page_copies: _Optional[_Iterable[_Union[PageCopy, _Mapping]]] = ..., dropped_media: _Optional[_Iterable[str]] = ..., encodes: _Optional[_Iterable[_Union[Encode, _Mapping]]] = ..., released_rows: _Optional[_Iterable[int]] = ..., new_rows: _Optional[_Iterable[_Union[NewRow, _Mapping]]] = ..., new_pages: _Optional[_Iterable[_Union[NewPages, _Mapping]]] = ..., encoder_runs: _Optional[_Iterable[_Union[EncoderRun, _Mapping]]] = ..., prefill: _Optional[_Union[Prefill, _Mapping]] = ..., decode: _Optional[_Union[Decode, _Mapping]] = ..., sequences: _Optional[_Union[Sequences, _Mapping]] = ...) -> None: ...

class Sequences(_message.Message):
    __slots__ = ("token_ids", "token_types", "lengths", "unpooled_tokens", "traced_tokens", "images")
    class TracedTokensEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    class ImagesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: Media
        def __init__(self, key: _Optional[int] = ..., value: _Optional[_Union[Media, _Mapping]] = ...) -> None: ...
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    TOKEN_TYPES_FIELD_NUMBER: _ClassVar[int]
    LENGTHS_FIELD_NUMBER: _ClassVar[int]
    UNPOOLED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    TRACED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    IMAGES_FIELD_NUMBER: _ClassVar[int]
    token_ids: bytes
    token_types: bytes
    lengths: bytes
    unpooled_tokens: bytes
    traced_tokens: _containers.ScalarMap[str, int]
    images: _containers.MessageMap[int, Media]
    def __init__(self, token_ids: _Optional[bytes] = ..., token_types: _Optional[bytes] = ..., lengths: _Optional[bytes] = ..., unpooled_tokens: _Optional[bytes] = ..., traced_tokens: _Optional[_Mapping[str, int]] = ..., images: _Optional[_Mapping[int, Media]] = ...) -> None: ...

class Resize(_message.Message):
    __slots__ = ("transfers", "moves")
    TRANSFERS_FIELD_NUMBER: _ClassVar[int]
    MOVES_FIELD_NUMBER: _ClassVar[int]
    transfers: _containers.RepeatedCompositeFieldContainer[Transfer]
    moves: _containers.RepeatedCompositeFieldContainer[PageMoves]
    def __init__(self, transfers: _Optional[_Iterable[_Union[Transfer, _Mapping]]] = ..., moves: _Optional[_Iterable[_Union[PageMoves, _Mapping]]] = ...) -> None: ...

class PageMoves(_message.Message):
    __slots__ = ("group", "sources", "targets")
    GROUP_FIELD_NUMBER: _ClassVar[int]
    SOURCES_FIELD_NUMBER: _ClassVar[int]
    TARGETS_FIELD_NUMBER: _ClassVar[int]
    group: int
    sources: _containers.RepeatedScalarFieldContainer[int]
    targets: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, group: _Optional[int] = ..., sources: _Optional[_Iterable[int]] = ..., targets: _Optional[_Iterable[int]] = ...) -> None: ...

class Transfer(_message.Message):
    __slots__ = ("group", "to_host", "pages", "host_pages")
    GROUP_FIELD_NUMBER: _ClassVar[int]
    TO_HOST_FIELD_NUMBER: _ClassVar[int]
    PAGES_FIELD_NUMBER: _ClassVar[int]
    HOST_PAGES_FIELD_NUMBER: _ClassVar[int]
    group: int
    to_host: bool
    pages: _containers.RepeatedScalarFieldContainer[int]
    host_pages: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, group: _Optional[int] = ..., to_host: _Optional[bool] = ..., pages: _Optional[_Iterable[int]] = ..., host_pages: _Optional[_Iterable[int]] = ...) -> None: ...

class PageCopy(_message.Message):
    __slots__ = ("group", "source", "target")
    GROUP_FIELD_NUMBER: _ClassVar[int]
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    TARGET_FIELD_NUMBER: _ClassVar[int]
    group: int
    source: int
    target: int
    def __init__(self, group: _Optional[int] = ..., source: _Optional[int] = ..., target: _Optional[int] = ...) -> None: ...

class Encode(_message.Message):
    __slots__ = ("name", "cost")
    NAME_FIELD_NUMBER: _ClassVar[int]
    COST_FIELD_NUMBER: _ClassVar[int]
    name: str
    cost: int
    def __init__(self, name: _Optional[str] = ..., cost: _Optional[int] = ...) -> None: ...

class EncoderRun(_message.Message):
    __slots__ = ("content", "pages")
    CONTENT_FIELD_NUMBER: _ClassVar[int]
    PAGES_FIELD_NUMBER: _ClassVar[int]
    content: bytes
    pages: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, content: _Optional[bytes] = ..., pages: _Optional[_Iterable[int]] = ...) -> None: ...

class NewRow(_message.Message):
    __slots__ = ("row", "token_ids", "prompt_tokens", "cached_tokens", "sampling", "score_prompt", "traceparent", "adapter", "media", "encoder_tokens", "unpooled_tokens")
    ROW_FIELD_NUMBER: _ClassVar[int]
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    PROMPT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    CACHED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    SAMPLING_FIELD_NUMBER: _ClassVar[int]
    SCORE_PROMPT_FIELD_NUMBER: _ClassVar[int]
    TRACEPARENT_FIELD_NUMBER: _ClassVar[int]
    ADAPTER_FIELD_NUMBER: _ClassVar[int]
    MEDIA_FIELD_NUMBER: _ClassVar[int]
    ENCODER_TOKENS_FIELD_NUMBER: _ClassVar[int]
    UNPOOLED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    row: int
    token_ids: _containers.RepeatedScalarFieldContainer[int]
    prompt_tokens: int
    cached_tokens: int
    sampling: Sampling
    score_prompt: bool
    traceparent: str
    adapter: str
    media: _containers.RepeatedCompositeFieldContainer[MediaSpan]
    encoder_tokens: int
    unpooled_tokens: int
    def __init__(self, row: _Optional[int] = ..., token_ids: _Optional[_Iterable[int]] = ..., prompt_tokens: _Optional[int] = ..., cached_tokens: _Optional[int] = ..., sampling: _Optional[_Union[Sampling, _Mapping]] = ..., score_prompt: _Optional[bool] = ..., traceparent: _Optional[str] = ..., adapter: _Optional[str] = ..., media: _Optional[_Iterable[_Union[MediaSpan, _Mapping]]] = ..., encoder_tokens: _Optional[int] = ..., unpooled_tokens: _Optional[int] = ...) -> None: ...

class MediaSpan(_message.Message):
    __slots__ = ("name", "start", "end", "token_id", "grids", "attends_both_ways", "bidirectional_tokens")
    NAME_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    END_FIELD_NUMBER: _ClassVar[int]
    TOKEN_ID_FIELD_NUMBER: _ClassVar[int]
    GRIDS_FIELD_NUMBER: _ClassVar[int]
    ATTENDS_BOTH_WAYS_FIELD_NUMBER: _ClassVar[int]
    BIDIRECTIONAL_TOKENS_FIELD_NUMBER: _ClassVar[int]
    name: str
    start: int
    end: int
    token_id: int
    grids: _containers.RepeatedCompositeFieldContainer[Grid]
    attends_both_ways: bool
    bidirectional_tokens: int
    def __init__(self, name: _Optional[str] = ..., start: _Optional[int] = ..., end: _Optional[int] = ..., token_id: _Optional[int] = ..., grids: _Optional[_Iterable[_Union[Grid, _Mapping]]] = ..., attends_both_ways: _Optional[bool] = ..., bidirectional_tokens: _Optional[int] = ...) -> None: ...

class Grid(_message.Message):
    __slots__ = ("rows", "columns", "times", "length")
    ROWS_FIELD_NUMBER: _ClassVar[int]
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    TIMES_FIELD_NUMBER: _ClassVar[int]
    LENGTH_FIELD_NUMBER: _ClassVar[int]
    rows: int
    columns: int
    times: _containers.RepeatedScalarFieldContainer[int]
    length: int
    def __init__(self, rows: _Optional[int] = ..., columns: _Optional[int] = ..., times: _Optional[_Iterable[int]] = ..., length: _Optional[int] = ...) -> None: ...

class Sampling(_message.Message):
    __slots__ = ("temperature", "top_k", "top_p", "seed", "choice_index", "watermark", "repetition_penalty", "tgi_frequency_penalty", "frequency_penalty", "presence_penalty", "whisper", "generation_rules", "dry", "logit_bias", "allowed_token_ids", "banned_sequences", "min_tokens", "end_token_ids", "grammar", "thinking_budget", "min_p", "typical_p", "top_logprobs", "logprob_token_ids", "raw_logprobs")
    class LogitBiasEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: float
        def __init__(self, key: _Optional[int] = ..., value: _Optional[float] = ...) -> None: ...
    TEMPERATURE_FIELD_NUMBER: _ClassVar[int]
    TOP_K_FIELD_NUMBER: _ClassVar[int]
    TOP_P_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    CHOICE_INDEX_FIELD_NUMBER: _ClassVar[int]
    WATERMARK_FIELD_NUMBER: _ClassVar[int]
    REPETITION_PENALTY_FIELD_NUMBER: _ClassVar[int]
    TGI_FREQUENCY_PENALTY_FIELD_NUMBER: _ClassVar[int]
    FREQUENCY_PENALTY_FIELD_NUMBER: _ClassVar[int]
    PRESENCE_PENALTY_FIELD_NUMBER: _ClassVar[int]
    WHISPER_FIELD_NUMBER: _ClassVar[int]
    GENERATION_RULES_FIELD_NUMBER: _ClassVar[int]
    DRY_FIELD_NUMBER: _ClassVar[int]
    LOGIT_BIAS_FIELD_NUMBER: _ClassVar[int]
    ALLOWED_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    BANNED_SEQUENCES_FIELD_NUMBER: _ClassVar[int]
    MIN_TOKENS_FIELD_NUMBER: _ClassVar[int]
    END_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    GRAMMAR_FIELD_NUMBER: _ClassVar[int]
    THINKING_BUDGET_FIELD_NUMBER: _ClassVar[int]
    MIN_P_FIELD_NUMBER: _ClassVar[int]
    TYPICAL_P_FIELD_NUMBER: _ClassVar[int]
    TOP_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    LOGPROB_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    RAW_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    temperature: float
    top_k: int
    top_p: float
    seed: int
    choice_index: int
    watermark: Watermark
    repetition_penalty: float
    tgi_frequency_penalty: float
    frequency_penalty: float
    presence_penalty: float
    whisper: WhisperRules
    generation_rules: GenerationRules
    dry: Dry
    logit_bias: _containers.ScalarMap[int, float]
    allowed_token_ids: _containers.RepeatedScalarFieldContainer[int]
    banned_sequences: _containers.RepeatedCompositeFieldContainer[TokenIds]
    min_tokens: int
    end_token_ids: _containers.RepeatedScalarFieldContainer[int]
    grammar: str
    thinking_budget: ThinkingBudget
    min_p: float
    typical_p: float
    top_logprobs: int
    logprob_token_ids: _containers.RepeatedScalarFieldContainer[int]
    raw_logprobs: bool
    def __init__(self, temperature: _Optional[float] = ..., top_k: _Optional[int] = ..., top_p: _Optional[float] = ..., seed: _Optional[int] = ..., choice_index: _Optional[int] = ..., watermark: _Optional[_Union[Watermark, _Mapping]] = ..., repetition_penalty: _Optional[float] = ..., tgi_frequency_penalty: _Optional[float] = ..., frequency_penalty: _Optional[float] = ..., presence_penalty: _Optional[float] = ..., whisper: _Optional[_Union[WhisperRules, _Mapping]] = ..., generation_rules: _Optional[_Union[GenerationRules, _Mapping]] = ..., dry: _Optional[_Union[Dry, _Mapping]] = ..., logit_bias: _Optional[_Mapping[int, float]] = ..., allowed_token_ids: _Optional[_Iterable[int]] = ..., banned_sequences: _Optional[_Iterable[_Union[TokenIds, _Mapping]]] = ..., min_tokens: _Optional[int] = ..., end_token_ids: _Optional[_Iterable[int]] = ..., grammar: _Optional[str] = ..., thinking_budget: _Optional[_Union[ThinkingBudget, _Mapping]] = ..., min_p: _Optional[float] = ..., typical_p: _Optional[float] = ..., top_logprobs: _Optional[int] = ..., logprob_token_ids: _Optional[_Iterable[int]] = ..., raw_logprobs: _Optional[bool] = ...) -> None: ...

class WhisperRules(_message.Message):
    __slots__ = ("detects_language", "prefix_ids", "timestamps")
    DETECTS_LANGUAGE_FIELD_NUMBER: _ClassVar[int]
    PREFIX_IDS_FIELD_NUMBER: _ClassVar[int]
    TIMESTAMPS_FIELD_NUMBER: _ClassVar[int]
    detects_language: bool
    prefix_ids: _containers.RepeatedScalarFieldContainer[int]
    timestamps: bool
    def __init__(self, detects_language: _Optional[bool] = ..., prefix_ids: _Optional[_Iterable[int]] = ..., timestamps: _Optional[bool] = ...) -> None: ...

class GenerationRules(_message.Message):
    __slots__ = ("forced_last_id", "max_tokens", "min_tokens", "eos_id", "no_repeat_ngram_size")
    FORCED_LAST_ID_FIELD_NUMBER: _ClassVar[int]
    MAX_TOKENS_FIELD_NUMBER: _ClassVar[int]
    MIN_TOKENS_FIELD_NUMBER: _ClassVar[int]
    EOS_ID_FIELD_NUMBER: _ClassVar[int]
    NO_REPEAT_NGRAM_SIZE_FIELD_NUMBER: _ClassVar[int]
    forced_last_id: int
    max_tokens: int
    min_tokens: int
    eos_id: int
    no_repeat_ngram_size: int
    def __init__(self, forced_last_id: _Optional[int] = ..., max_tokens: _Optional[int] = ..., min_tokens: _Optional[int] = ..., eos_id: _Optional[int] = ..., no_repeat_ngram_size: _Optional[int] = ...) -> None: ...

class TokenIds(_message.Message):
    __slots__ = ("ids",)
    IDS_FIELD_NUMBER: _ClassVar[int]
    ids: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, ids: _Optional[_Iterable[int]] = ...) -> None: ...

class ThinkingBudget(_message.Message):
    __slots__ = ("max_tokens", "start", "ends", "forced_ids")
    MAX_TOKENS_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    ENDS_FIELD_NUMBER: _ClassVar[int]
    FORCED_IDS_FIELD_NUMBER: _ClassVar[int]
    max_tokens: int
    start: TokenPattern
    ends: _containers.RepeatedCompositeFieldContainer[TokenPattern]
    forced_ids: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, max_tokens: _Optional[int] = ..., start: _Optional[_Union[TokenPattern, _Mapping]] = ..., ends: _Optional[_Iterable[_Union[TokenPattern, _Mapping]]] = ..., forced_ids: _Optional[_Iterable[int]] = ...) -> None: ...

class TokenPattern(_message.Message):
    __slots__ = ("positions",)
    POSITIONS_FIELD_NUMBER: _ClassVar[int]
    positions: _containers.RepeatedCompositeFieldContainer[TokenIds]
    def __init__(self, positions: _Optional[_Iterable[_Union[TokenIds, _Mapping]]] = ...) -> None: ...

class Watermark(_message.Message):
    __slots__ = ("gamma", "delta")
    GAMMA_FIELD_NUMBER: _ClassVar[int]
    DELTA_FIELD_NUMBER: _ClassVar[int]
    gamma: float
    delta: float
    def __init__(self, gamma: _Optional[float] = ..., delta: _Optional[float] = ...) -> None: ...

class Dry(_message.Message):
    __slots__ = ("multiplier", "base", "allowed_length", "window", "breaker_ids")
    MULTIPLIER_FIELD_NUMBER: _ClassVar[int]
    BASE_FIELD_NUMBER: _ClassVar[int]
    ALLOWED_LENGTH_FIELD_NUMBER: _ClassVar[int]
    WINDOW_FIELD_NUMBER: _ClassVar[int]
    BREAKER_IDS_FIELD_NUMBER: _ClassVar[int]
    multiplier: float
    base: float
    allowed_length: int
    window: int
    breaker_ids: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, multiplier: _Optional[float] = ..., base: _Optional[float] = ..., allowed_length: _Optional[int] = ..., window: _Optional[int] = ..., breaker_ids: _Optional[_Iterable[int]] = ...) -> None: ...

class NewPages(_message.Message):
    __slots__ = ("rows", "indices", "pages")
    ROWS_FIELD_NUMBER: _ClassVar[int]
    INDICES_FIELD_NUMBER: _ClassVar[int]
    PAGES_FIELD_NUMBER: _ClassVar[int]
    rows: _containers.RepeatedScalarFieldContainer[int]
    indices: _containers.RepeatedScalarFieldContainer[int]
    pages: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, rows: _Optional[_Iterable[int]] = ..., indices: _Optional[_Iterable[int]] = ..., pages: _Optional[_Iterable[int]] = ...) -> None: ...

class Prefill(_message.Message):
    __slots__ = ("rows", "token_counts")
    ROWS_FIELD_NUMBER: _ClassVar[int]
    TOKEN_COUNTS_FIELD_NUMBER: _ClassVar[int]
    rows: _containers.RepeatedScalarFieldContainer[int]
    token_counts: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, rows: _Optional[_Iterable[int]] = ..., token_counts: _Optional[_Iterable[int]] = ...) -> None: ...

class Decode(_message.Message):
    __slots__ = ("rows", "extra_passes", "shared_prefixes", "draft_tokens", "last_tokens", "positions")
    ROWS_FIELD_NUMBER: _ClassVar[int]
    EXTRA_PASSES_FIELD_NUMBER: _ClassVar[int]
    SHARED_PREFIXES_FIELD_NUMBER: _ClassVar[int]
    DRAFT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    LAST_TOKENS_FIELD_NUMBER: _ClassVar[int]
    POSITIONS_FIELD_NUMBER: _ClassVar[int]
    rows: _containers.RepeatedScalarFieldContainer[int]
    extra_passes: int
    shared_prefixes: _containers.RepeatedCompositeFieldContainer[SharedPrefix]
    draft_tokens: int
    last_tokens: _containers.RepeatedScalarFieldContainer[int]
    positions: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, rows: _Optional[_Iterable[int]] = ..., extra_passes: _Optional[int] = ..., shared_prefixes: _Optional[_Iterable[_Union[SharedPrefix, _Mapping]]] = ..., draft_tokens: _Optional[int] = ..., last_tokens: _Optional[_Iterable[int]] = ..., positions: _Optional[_Iterable[int]] = ...) -> None: ...

class SharedPrefix(_message.Message):
    __slots__ = ("row_indices", "page_count")
    ROW_INDICES_FIELD_NUMBER: _ClassVar[int]
    PAGE_COUNT_FIELD_NUMBER: _ClassVar[int]
    row_indices: _containers.RepeatedScalarFieldContainer[int]
    page_count: int
    def __init__(self, row_indices: _Optional[_Iterable[int]] = ..., page_count: _Optional[int] = ...) -> None: ...

class StepResult(_message.Message):
    __slots__ = ("epoch", "id", "token_counts", "token_ids", "logprobs", "error", "extras", "seconds", "accepted_drafts", "loaded_pages", "pooled")
    class ExtrasEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: RowExtras
        def __init__(self, key: _Optional[int] = ..., value: _Optional[_Union[RowExtras, _Mapping]] = ...) -> None: ...
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    TOKEN_COUNTS_FIELD_NUMBER: _ClassVar[int]
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    EXTRAS_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    ACCEPTED_DRAFTS_FIELD_NUMBER: _ClassVar[int]
    LOADED_PAGES_FIELD_NUMBER: _ClassVar[int]
    POOLED_FIELD_NUMBER: _ClassVar[int]
    epoch: int
    id: int
    token_counts: _containers.RepeatedScalarFieldContainer[int]
    token_ids: _containers.RepeatedScalarFieldContainer[int]
    logprobs: _containers.RepeatedScalarFieldContainer[float]
    error: str
    extras: _containers.MessageMap[int, RowExtras]
    seconds: float
    accepted_drafts: _containers.RepeatedScalarFieldContainer[int]
    loaded_pages: int
    pooled: bytes
    def __init__(self, epoch: _Optional[int] = ..., id: _Optional[int] = ..., token_counts: _Optional[_Iterable[int]] = ..., token_ids: _Optional[_Iterable[int]] = ..., logprobs: _Optional[_Iterable[float]] = ..., error: _Optional[str] = ..., extras: _Optional[_Mapping[int, RowExtras]] = ..., seconds: _Optional[float] = ..., accepted_drafts: _Optional[_Iterable[int]] = ..., loaded_pages: _Optional[int] = ..., pooled: _Optional[bytes] = ...) -> None: ...

class RowExtras(_message.Message):
    __slots__ = ("top", "prompt_position", "prompt_logprobs", "prompt_top", "error", "tokens_before_error", "pooled")
    TOP_FIELD_NUMBER: _ClassVar[int]
    PROMPT_POSITION_FIELD_NUMBER: _ClassVar[int]
    PROMPT_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    PROMPT_TOP_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    TOKENS_BEFORE_ERROR_FIELD_NUMBER: _ClassVar[int]
    POOLED_FIELD_NUMBER: _ClassVar[int]
    top: _containers.RepeatedCompositeFieldContainer[TopLogprobs]
    prompt_position: int
    prompt_logprobs: _containers.RepeatedScalarFieldContainer[float]
    prompt_top: _containers.RepeatedCompositeFieldContainer[TopLogprobs]
    error: str
    tokens_before_error: int
    pooled: bytes
    def __init__(self, top: _Optional[_Iterable[_Union[TopLogprobs, _Mapping]]] = ..., prompt_position: _Optional[int] = ..., prompt_logprobs: _Optional[_Iterable[float]] = ..., prompt_top: _Optional[_Iterable[_Union[TopLogprobs, _Mapping]]] = ..., error: _Optional[str] = ..., tokens_before_error: _Optional[int] = ..., pooled: _Optional[bytes] = ...) -> None: ...

class TopLogprobs(_message.Message):
    __slots__ = ("token_ids", "logprobs")
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    token_ids: _containers.RepeatedScalarFieldContainer[int]
    logprobs: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, token_ids: _Optional[_Iterable[int]] = ..., logprobs: _Optional[_Iterable[float]] = ...) -> None: ...
