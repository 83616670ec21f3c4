"""The typed configuration of a server. Every process has the same one.

A field has the name of its flag: `scheduler.max_batch_size` is `--max-batch-size`.
Only the `cli` packages fill it from flags and the environment. Child processes get it as JSON.
"""

import json
from dataclasses import dataclass, field, replace
from enum import StrEnum
from ipaddress import IPv4Network, IPv6Network, ip_network
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeVar

import msgspec

from outrider_runtime.cores import usable_cores
from outrider_runtime.errors import StartupError
from outrider_runtime.sockets import Address

T = TypeVar("T")

USUAL_REQUESTS = 1024  # for each replica
DEFAULT_GRAPH_ROWS = (1, 2, 4, *range(8, 257, 8))
_WORKERS_FOR_ONE_GPU = 4
_MIN_CORES_FOR_WORKERS = 5
MAX_DRAFT_TOKENS = 15  # a graph's padding has a single page for its token and its drafts


class Tier(StrEnum):
    """Which code runs a model: our own layers, or transformers' with or without our KV cache."""

    NATIVE = "native"
    PAGED = "transformers-paged"
    PLAIN = "transformers"


class LoRASource(NamedTuple):
    """An adapter's name, and where its files are."""

    name: str
    source: str  # a folder, or a Hub id with perhaps "@revision"

    def __str__(self) -> str:
        return f"{self.name}={self.source}"


@dataclass(frozen=True)
class ModelConfig:
    """Which model is served, and how it and its tokenizer are loaded."""

    model_id: str = ""  # a Hub id or a folder
    revision: str | None = None
    huggingface_hub_cache: Path | None = None
    dtype: str | None = None
    quantize: str | None = None
    load_format: str = "safetensors"
    weights_cache_override: Path | None = None
    trust_remote_code: bool = False
    model_tier: str | None = None
    runner: str = "auto"
    convert: str = "auto"
    pooling: str | None = None
    rope_scaling: str | None = None
    rope_factor: float | None = None
    tokenizer_config_path: Path | None = None
    tool_call_parser: str | None = None
    reasoning_parser: str | None = None
    generation_config: str = "auto"


@dataclass(frozen=True)
class CacheConfig:
    """The KV cache: its type, its size, prefix caching and offload to host memory."""

    kv_cache_dtype: str | None = None
    cuda_memory_fraction: float = 1.0
    max_batch_total_tokens: int | None = None
    prefix_caching: bool = True
    host_cache_gib: float = 0


@dataclass(frozen=True)
class SchedulerConfig:
    """Limits on the requests and tokens of continuous batching. None is chosen at warm-up."""

    max_concurrent_requests: int | None = None
    max_batch_size: int | None = None
    max_batch_prefill_tokens: int | None = None
    max_input_tokens: int | None = None
    max_total_tokens: int | None = None


@dataclass(frozen=True)
class ParallelConfig:
    """Tensor, pipeline and data parallelism, and how the router and the shards reach each other."""

    tensor_parallel_size: int = 1  # until the launcher has chosen it, the least that it may be
    pipeline_parallel_size: int = 1
    enable_expert_parallel: bool = False
    num_replicas: int = 1  # the data parallel size
    collectives: str | None = None
    shard_addresses: tuple[Address, ...] = ()
    shard_token: str | None = field(default=None, repr=False)
    shard_tls_cert: Path | None = None
    shard_tls_key: Path | None = None
    shard_tls_ca: Path | None = None
    connect_timeout: int = 600
    recovery_timeout: int = 600
    step_timeout: int | None = None
    hang_timeout: int = 20


@dataclass(frozen=True)
class KernelConfig:
    """Which kernels and graphs a shard uses."""

    attention: str | None = None
    cuda_graphs: tuple[int, ...] | None = None
    disable_fast_paths: tuple[str, ...] = ()
    deterministic: bool = False


@dataclass(frozen=True)
class SpeculativeConfig:
    """Speculative decoding."""

    speculate: int | None = None  # None: the shard chooses, by the drafter that it finds
    draft_model: str | None = None
    speculative_method: str | None = None  # "mtp" or "ngram"
    fixed_acceptance_length: float | None = None  # mean tokens a pass, the target's own included

    @property
    def may_use_mtp_head(self) -> bool:
        return not (self.speculate == 0 or self.draft_model or self.speculative_method == "ngram")


@dataclass(frozen=True)
class LoRAConfig:
    """LoRA adapters."""

    lora_adapters: tuple[LoRASource, ...] = ()
    runtime_adapters: tuple[str, ...] = ()
    lora_slots: int = 8
    max_lora_rank: int = 32
    is_restart: bool = False  # then an adapter that can no longer be read is left out

    @property
    def has_adapters(self) -> bool:
        return bool(self.lora_adapters or self.runtime_adapters)


@dataclass(frozen=True)
class MultimodalConfig:
    """Limits on images, on fetching them, and on recordings."""

    max_images: int = 32
    max_image_pixels: int = 1 << 26
    image_cache_tokens: int = 1 << 16
    max_image_fetch_size: int = 32 << 20
    image_fetch_timeout: int = 10
    allow_image_network: tuple[str, ...] = ()  # in CIDR notation
    max_video_seconds: int = 3600
    max_video_tokens: int = 1 << 14
    max_audio_bytes: int = 1 << 30
    max_audio_seconds: int = 6 * 3600

    @property
    def allowed_networks(self) -> tuple[IPv4Network | IPv6Network, ...]:
        return tuple(map(ip_network, self.allow_image_network))


@dataclass(frozen=True)
class RequestConfig:
    """What one request may ask for, and the threads that check it."""

    max_stop_sequences: int = 16
    max_top_n_tokens: int = 20
    max_best_of: int = 8
    max_client_batch_size: int = 128
    trust_request_chat_template: bool = False
    disable_grammar_support: bool = False
    watermark_gamma: float = 0.5
    watermark_delta: float = 2.0
    validation_workers: int = 4


@dataclass(frozen=True)
class ServerConfig:
    """The HTTP server."""

    hostname: str = "127.0.0.1"
    port: int = 3000
    unix_socket: Path | None = None
    api_key: str | None = field(default=None, repr=False)
    cors_allow_origin: tuple[str, ...] = ()
    payload_limit: int = 16 << 20
    client_timeout: int = 60
    stream_keep_alive: int = 15
    graceful_termination_timeout: int = 90
    http_workers: int | None = None
    state_dir: Path | None = None  # for stored responses, which are otherwise in memory
    responses_max_bytes: int = 512 << 20
    responses_max_age: int = 30 * 24 * 3600
    # These have a variable and no flag. Vertex AI sets the first two.
    aip_health_route: str | None = None
    aip_predict_route: str | None = None
    compute_type: str | None = None  # for the x-compute-type header


@dataclass(frozen=True)
class ObservabilityConfig:
    """Logs, traces and profiles."""

    log_level: str = "INFO"
    json_output: bool = False
    otlp_endpoint: str | None = None
    otlp_service_name: str | None = None
    trace_content: bool = False
    profile_dir: Path | None = None


@dataclass(frozen=True)
class LauncherConfig:
    """Which processes the launcher starts, and where."""

    num_shard: int | None = None
    sharded: bool | None = None
    shard_uds_path: str | None = None
    only_run: str | None = None
    ray_address: str | None = None
    max_restarts: int = 10
    standby_shards: bool | None = None


@dataclass(frozen=True)
class OutriderConfig:
    """All the sections."""

    model: ModelConfig = ModelConfig()
    cache: CacheConfig = CacheConfig()
    scheduler: SchedulerConfig = SchedulerConfig()
    parallel: ParallelConfig = ParallelConfig()
    kernel: KernelConfig = KernelConfig()
    speculative: SpeculativeConfig = SpeculativeConfig()
    lora: LoRAConfig = LoRAConfig()
    multimodal: MultimodalConfig = MultimodalConfig()
    request: RequestConfig = RequestConfig()
    server: ServerConfig = ServerConfig()
    observability: ObservabilityConfig = ObservabilityConfig()
    launcher: LauncherConfig = LauncherConfig()

    def __post_init__(self) -> None:
        if self.speculative.speculative_method and self.speculative.draft_model:
            raise StartupError("give either --speculative-method or --draft-model, not both")
        if self.speculative.fixed_acceptance_length is None:
            return
        if self.model.load_format != "dummy":
            raise StartupError(
                "--fixed-acceptance-length accepts wrong tokens, so it needs --load-format dummy"
            )
        if self.speculative.speculate == 0:
            raise StartupError("--fixed-acceptance-length needs drafts, and --speculate is 0")

    @classmethod
    def of(cls, **values: Any) -> Self:
        """The defaults, but for these fields of any section."""
        return cls().replacing(**values)

    def replacing(self, **values: Any) -> Self:
        """A copy with these fields changed, each in its section."""
        if unknown := values.keys() - self.by_flag().keys():
            raise TypeError(f"no config has a field {min(unknown)}")
        sections = {
            name: replace(one, **{key: values[key] for key in vars(one).keys() & values.keys()})
            for name, one in vars(self).items()
        }
        return replace(self, **sections)

    def by_flag(self) -> dict[str, Any]:
        """The fields of all sections."""
        return {key: value for one in vars(self).values() for key, value in vars(one).items()}

    @property
    def request_cap(self) -> int:
        return self.scheduler.max_concurrent_requests or USUAL_REQUESTS * self.parallel.num_replicas

    @property
    def worker_count(self) -> int:
        """How many API workers there are."""
        given = self.server.http_workers
        return default_worker_count(self.parallel.num_replicas) if given is None else given

    @property
    def budget_scale(self) -> int:
        """Requests may hold so many times the memory that they may in a router without workers."""
        return max(min(self.parallel.num_replicas, self.worker_count), 1)


def default_worker_count(replicas: int, *, shards_need_cores: bool = False) -> int:
    """Never one, which would only add a hop. Beside a model on the CPU, no more than replicas."""
    wanted = replicas if shards_need_cores else max(replicas, _WORKERS_FOR_ONE_GPU)
    cores = usable_cores()
    return min(wanted, cores // 2) if wanted > 1 and cores >= _MIN_CORES_FOR_WORKERS else 0


def to_json(value: object) -> str:
    """A config, or any dataclass that holds one.

    It holds the secrets, so it is for a pipe, and never for a command line or a log.
    """
    # msgspec's own encoder refuses a path that is not UTF-8.
    return json.dumps(msgspec.to_builtins(value, enc_hook=str))


def from_json(text: str | bytes, kind: type[T]) -> T:
    return msgspec.convert(json.loads(text), kind, dec_hook=lambda path_type, path: path_type(path))
