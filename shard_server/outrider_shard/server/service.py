"""The shard's gRPC service, as generate.proto defines it."""

import logging
import os
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future
from contextlib import suppress
from queue import SimpleQueue
from typing import NoReturn

import grpc
import torch

from outrider_proto import generate_pb2 as pb
from outrider_proto.generate_pb2_grpc import ShardServicer
from outrider_runtime import __version__
from outrider_runtime.config import OutriderConfig
from outrider_runtime.errors import StartupError
from outrider_runtime.gc_freeze import freeze_gc_heap
from outrider_runtime.supervision.supervised import report_error
from outrider_shard.models.encoder import Encoder
from outrider_shard.models.model import LoadedModel
from outrider_shard.runner.encoder_runner import EncoderRunner
from outrider_shard.runner.encoder_warmup import warm_up_encoder
from outrider_shard.runner.model_runner import ModelRunner
from outrider_shard.runner.pipeline_parallel import Pipeline
from outrider_shard.runner.warmup import warm_up, warn_of_compiles
from outrider_shard.runner.warmup_cache import WarmupCache
from outrider_shard.server.profiler import ProfileError, Profiler
from outrider_shard.server.spans import RowSpans
from outrider_shard.server.watchdog import StepTimer, Watchdog

log = logging.getLogger(__name__)

_STALE_EPOCH = "a later epoch has begun"
_AFTER_EVERY_EPOCH = 2**63 - 1
# One request causes at most four: then the router tries a prompt of its own.
_MAX_FAILURES_IN_A_ROW = 5
_SECONDS_TO_REPLY = 0.5
_IDLE_SECONDS = 2
_GPU_STEP_TIMEOUT = 120
_CPU_STEP_TIMEOUT = 1200
_Wait = Callable[[], pb.StepResult]


class ShardService(ShardServicer):
    """Serves the router. `launch_thread` queues all device work. A stream's thread replies."""

    def __init__(
        self,
        model: LoadedModel,
        config: OutriderConfig,
        launch_thread: Executor,
        watchdog: Watchdog,
        spans: RowSpans,
        warmup_cache: WarmupCache,
    ) -> None:
        self._warmup_cache = warmup_cache
        self._watchdog = watchdog
        self._spans = spans
        self._warmup_lock = threading.Lock()
        self._model = model
        self._config = config
        self._launch_thread = launch_thread
        self._profiler = Profiler(
            config.observability.profile_dir, model.ranks.world_rank, launch_thread
        )
        self._pipeline = Pipeline(model)
        self._runner: ModelRunner | EncoderRunner | None = None
        self._last_warmup: tuple[pb.WarmupRequest, pb.WarmupResponse] | None = None
        self._highest_epoch_read = 0  # the launch thread may be waiting with a step of it
        self._epoch = 0
        self._failures_in_a_row = 0
        self._epoch_error: str | None = None
        self._timers: set[StepTimer] = set()  # one for each open stream
        self._replied_at = 0.0

    @property
    def idle_seconds(self) -> float | None:
        """None if no router is connected."""
        if not (timers := list(self._timers)):
            return None
        is_busy = any(timer.begun_at is not None for timer in timers)
        return 0 if is_busy else time.perf_counter() - self._replied_at

    def Info(self, request: pb.InfoRequest, context: grpc.ServicerContext) -> pb.InfoResponse:
        model = self._model
        on_gpu, adapters = model.device.type == "cuda", model.decoder.adapters
        return pb.InfoResponse(
            rank=model.ranks.world_rank,
            world_size=model.ranks.world_size,
            stage_count=model.ranks.pp_size,
            version=__version__,
            device=model.device.type,
            dtype=str(model.dtype).removeprefix("torch."),
            attention=model.backend.name,
            vocab_size=model.traits.vocab_size,
            max_positions=model.traits.max_positions,
            cache_groups=model.traits.cache_groups,
            rope_switch=model.traits.rope_switch,
            is_encoder_decoder=model.traits.is_encoder_decoder,
            encoder=model.traits.encoder,
            deterministic=self._config.kernel.deterministic,
            is_context_extended=self._config.model.rope_factor is not None,
            tier=model.tier,
            tier_reason=model.tier_reason,
            epoch=self._highest_epoch_read,
            checkpoint=model.fingerprint,
            draft_tokens=model.draft_tokens,
            drafter=model.drafter_name,
            fixed_acceptance_length=self._config.speculative.fixed_acceptance_length,
            device_name=torch.cuda.get_device_name(model.device) if on_gpu else "cpu",
            quantization=model.quantization,
            kv_cache_dtype=self._config.cache.kv_cache_dtype,
            adapters=adapters.listed if adapters else (),
            adapter_slots=adapters.lora_layers.slot_count if adapters else 0,
            loads_adapters=bool(self._config.lora.runtime_adapters),
            vision=model.vision.info if model.vision else None,
            no_vision_reason=model.no_vision_reason,
            pooling=model.pooler.info if model.pooler else None,
        )

    def PutMedia(self, request: pb.Media, context: grpc.ServicerContext) -> pb.PutMediaResponse:
        if self._runner is None or self._runner.media is None:
            context.abort(grpc.StatusCode.UNAVAILABLE, "not warmed up for images")
        try:
            return pb.PutMediaResponse(cost=self._runner.media.put(request))
        except ValueError as error:
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))

    def SetAdapters(self, request: pb.Adapters, context: grpc.ServicerContext) -> pb.Adapters:
        if (store := self._model.decoder.adapters) is None:
            context.abort(grpc.StatusCode.FAILED_PRECONDITION, "the shard has no room for adapters")
        return pb.Adapters(adapters=store.set(request.adapters))

    def Warmup(self, request: pb.WarmupRequest, context: grpc.ServicerContext) -> pb.WarmupResponse:
        # A new router may ask while the last one's call runs. Every rank must warm up just once.
        with self._warmup_lock:
            if self._last_warmup is None or self._last_warmup[0] != request:
                try:
                    with self._watchdog.busy():
                        response = self._launch_thread.submit(self._warm_up, request).result()
                except Exception as error:
                    context.abort(grpc.StatusCode.FAILED_PRECONDITION, self._fail_warmup(error))
                self._last_warmup = (request, response)
                self._watchdog.note_ready()
            return self._last_warmup[1]

    def PrepareGrammar(
        self, request: pb.PrepareGrammarRequest, context: grpc.ServicerContext
    ) -> pb.PrepareGrammarResponse:
        if self._runner is None or self._runner.grammars is None:
            context.abort(grpc.StatusCode.FAILED_PRECONDITION, "not warmed up for grammars")
        self._runner.grammars.compiled(request.grammar)
        return pb.PrepareGrammarResponse()

    def Profile(
        self, request: pb.ProfileRequest, context: grpc.ServicerContext
    ) -> pb.ProfileResponse:
        try:
            with self._watchdog.busy():
                return pb.ProfileResponse(path=str(self._profiler.record(request.seconds)))
        except ProfileError as error:
            context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error))

    def Run(
        self, steps: Iterator[pb.Step], context: grpc.ServicerContext
    ) -> Iterator[pb.StepResult]:
        launched: SimpleQueue[tuple[pb.Step, float, Future[_Wait]] | None] = SimpleQueue()
        default = _GPU_STEP_TIMEOUT if self._model.device.type == "cuda" else _CPU_STEP_TIMEOUT
        timer = StepTimer(self._config.parallel.step_timeout or default)

        def read() -> None:
            # Once the router is gone, a step that the other ranks never got may wait for the next.
            self._timers.add(timer)
            with self._watchdog.watching(timer), suppress(grpc.RpcError):
                for step in steps:
                    self._highest_epoch_read = max(self._highest_epoch_read, step.epoch)
                    launch = self._launch_thread.submit(self._launch, step)
                    launched.put((step, time.perf_counter(), launch))
            self._timers.remove(timer)
            launched.put(None)

        threading.Thread(target=read, name="read-steps", daemon=True).start()
        ended_at = 0.0
        for step, read_at, launch in iter(launched.get, None):
            timer.begun_at = begun_at = max(read_at, ended_at)
            self._spans.note_step_begun()
            try:
                result = launch.result()()
            except Exception:
                _crash(step)
            timer.begun_at, ended_at = None, time.perf_counter()
            self._replied_at = ended_at
            result.epoch, result.id, result.seconds = step.epoch, step.id, ended_at - begun_at
            if not result.HasField("error"):
                self._watchdog.note_progress()
            self._spans.add(step, result, begun_at, ended_at)
            yield result

    def _fail_warmup(self, error: Exception) -> str:
        """Other ranks may be waiting in a collective, which only this one's exit ends."""
        if not isinstance(error, StartupError):
            log.exception("the warm-up failed")
            error = StartupError(f"the warm-up failed: {type(error).__name__}: {error}")
        if self._model.ranks.world_size > 1:
            report_error(error)
            threading.Timer(_SECONDS_TO_REPLY, os._exit, [1]).start()
        return error.message

    def _warm_up(self, request: pb.WarmupRequest) -> pb.WarmupResponse:
        # These free a rank that is left with a lone step.
        self._model.ranks.agree_on_step(_AFTER_EVERY_EPOCH, 0)
        self._pipeline.flush((_AFTER_EVERY_EPOCH, 0))
        self._runner = self._last_warmup = None  # frees the old pool before the new is measured
        if isinstance(self._model.decoder, Encoder):
            self._runner, response = warm_up_encoder(self._model, request)
        else:
            self._runner, response = warm_up(self._model, self._config, request, self._warmup_cache)
        freeze_gc_heap()
        self._launch_thread.submit(self._capture_graphs, time.perf_counter())
        if grammars := self._runner.grammars:
            load = (grammars.load_vocabulary,)
            threading.Thread(target=self._when_idle, args=load, daemon=True).start()
        return response

    def _capture_graphs(self, ready_at: float) -> None:
        """Those that the warm-up has left: one at a time, each behind the steps that wait."""
        try:
            if self._runner and self._runner.capture_next():
                self._launch_thread.submit(self._capture_graphs, ready_at)
                return
        except Exception:
            log.exception("a graph could not be captured; a step that needs it will try again")
            return
        if seconds := round(time.perf_counter() - ready_at, 1):
            log.info("capturing the other graphs, between steps, took %.1f s", seconds)
        warn_of_compiles(self._model)

    def _when_idle(self, work: Callable[[], object]) -> None:
        """For work that holds the GIL, and would delay the first answer or any other."""
        time.sleep(_IDLE_SECONDS)
        while (idle := self.idle_seconds) is not None and idle < _IDLE_SECONDS:
            time.sleep(_IDLE_SECONDS - idle)
        work()

    def _launch(self, step: pb.Step) -> _Wait:
        """Raises only if the process cannot go on."""
        ranks, step_key = self._model.ranks, (step.epoch, step.id)
        if not ranks.agree_on_step(*step_key) or step.epoch < self._epoch:
            return _error_result(_STALE_EPOCH)
        if self._runner is None:
            return _error_result("the shard is not warmed up")
        if (received := self._pipeline.receive(step_key)) is None:
            return _error_result(_STALE_EPOCH)
        if step.epoch > self._epoch:
            self._epoch, self._epoch_error = step.epoch, None
            self._runner.reset()
        if self._epoch_error is None:
            try:
                output = self._runner.launch(step, received)
                self._pipeline.send(step_key, output.intermediate)
                self._failures_in_a_row = 0
                return output.wait if ranks.is_output_rank else pb.StepResult
            except Exception as error:
                if ranks.world_size > 1:
                    raise  # the others may be in a collective, which only our exit ends
                self._failures_in_a_row += 1
                if self._failures_in_a_row == _MAX_FAILURES_IN_A_ROW:
                    raise
                log.exception("step %d failed", step.id)
                self._epoch_error = f"{type(error).__name__}: {error}"
                if self._model.device.type == "cuda":
                    torch.cuda.synchronize()  # raises if the fault has spoilt the context
        return _error_result(self._epoch_error)


def _error_result(reason: str) -> _Wait:
    return lambda: pb.StepResult(error=reason)


def _crash(step: pb.Step) -> NoReturn:
    log.exception("step %d failed beyond repair", step.id)
    os._exit(1)  # an orderly exit would wait for the device and the other ranks
