"""What /info says: TGI's fields, then ours."""

from pydantic import BaseModel

from outrider_proto import generate_pb2 as pb
from outrider_router.api.model_tasks import Task, model_tasks
from outrider_router.engine.client import ModelLocation
from outrider_router.inputs.chat.detection.chooser import Formats
from outrider_router.shard_client.limits import Limits, caches_prefixes
from outrider_runtime import __version__
from outrider_runtime.config import OutriderConfig


class Pooling(BaseModel):
    """Of an embedder, a reranker or a classifier."""

    modes: list[str]
    output_size: int
    activation: str
    labels: list[str]
    prompts: dict[str, str]
    default_prompt_name: str | None


class ServerInfo(BaseModel):
    """The model, the limits and the settings in use."""

    model_id: str
    model_sha: str | None
    model_pipeline_tag: str | None = None
    max_concurrent_requests: int
    max_best_of: int
    max_stop_sequences: int
    max_input_tokens: int
    max_total_tokens: int
    validation_workers: int
    max_client_batch_size: int
    router: str = "outrider-router"
    version: str = __version__
    sha: str | None = None
    docker_label: str | None = None

    tasks: tuple[Task, ...]
    pooling: Pooling | None
    max_batch_prefill_tokens: int
    max_batch_total_tokens: int
    vocab_size: int
    prefix_caching: bool
    num_shard: int
    pipeline_parallel_size: int
    num_replicas: int
    device: str
    dtype: str
    quantization: str | None
    kv_cache_dtype: str
    lora_slots: int
    attention: str
    speculate: int
    drafter: str | None
    fixed_acceptance_length: float | None
    deterministic: bool
    tier: str
    tier_reason: str
    is_encoder_decoder: bool
    max_images: int
    modalities: list[str]
    tool_call_parser: str | None
    tool_call_parser_reason: str
    reasoning_parser: str
    reasoning_parser_reason: str


def describe(
    model: ModelLocation,
    config: OutriderConfig,
    limits: Limits,
    shard: pb.InfoResponse,
    formats: Formats,
    modalities: list[str],
) -> ServerInfo:
    return ServerInfo(
        model_id=model.name,
        model_sha=model.commit,
        tasks=model_tasks(shard),
        pooling=_describe_pooling(shard.pooling) if shard.HasField("pooling") else None,
        max_best_of=config.request.max_best_of,
        max_stop_sequences=config.request.max_stop_sequences,
        validation_workers=config.request.validation_workers,
        max_client_batch_size=config.request.max_client_batch_size,
        prefix_caching=caches_prefixes(config, shard),
        num_shard=shard.world_size // shard.stage_count,
        pipeline_parallel_size=shard.stage_count,
        num_replicas=config.parallel.num_replicas,
        device=shard.device,
        dtype=shard.dtype,
        quantization=shard.quantization or None,
        kv_cache_dtype=shard.kv_cache_dtype or shard.dtype,
        lora_slots=shard.adapter_slots,
        attention=shard.attention,
        speculate=shard.draft_tokens,
        drafter=shard.drafter or None,
        fixed_acceptance_length=shard.fixed_acceptance_length or None,
        deterministic=shard.deterministic,
        max_images=config.multimodal.max_images if shard.HasField("vision") else 0,
        modalities=modalities,
        tier=shard.tier,
        tier_reason=shard.tier_reason,
        tool_call_parser=formats.tools.name if formats.tools else None,
        tool_call_parser_reason=formats.tools_reason.value,
        reasoning_parser=formats.reasoning.name,
        reasoning_parser_reason=formats.reasoning_reason.value,
        **vars(limits),
    )


def _describe_pooling(pooling: pb.PoolingInfo) -> Pooling:
    activation = pb.PoolingInfo.Activation.Name(pooling.activation)
    return Pooling(
        modes=list(pooling.modes),
        output_size=pooling.output_size,
        activation=activation.removeprefix("ACTIVATION_").lower(),
        labels=list(pooling.labels),
        prompts=dict(pooling.prompts),
        default_prompt_name=pooling.default_prompt_name or None,
    )
