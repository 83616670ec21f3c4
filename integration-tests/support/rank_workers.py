"""Runs many checkpoints in one set of ranks over gloo. Each rank has a scheduler, all in step."""

import multiprocessing.connection
import os
import tempfile
import traceback
from contextlib import contextmanager

import torch
import torch.distributed as dist

from driving import ALWAYS_DRAFTS, Driver, needs_of, random_prompts
from every_way import LIMITS, run_every_way
from outrider_runtime.config import OutriderConfig
from outrider_shard.distributed.process_groups import init_distributed
from outrider_shard.distributed.rank_info import RankInfo
from outrider_shard.forward.forward_pass import BufferSizes
from outrider_shard.layers.moe import FusedMoE
from outrider_shard.loader.model_loader import load_model
from outrider_shard.models.encoder import Encoder
from outrider_shard.runner.model_runner import ModelRunner
from outrider_shard.runner.pipeline_parallel import Pipeline


class RankWorkers:
    """They start at the first `run`, and again after a failure."""

    def __init__(self, size, stages, private):
        self._sizes, self._private, self._workers = (size, stages), private, []

    def run(self, folder, work, **settings):
        """Each rank's `work(driver)`, such as `every_way`. For an encoder, `work(model)`."""
        self._workers = self._workers or self._start()
        for _, pipe in self._workers:
            pipe.send((folder, work, settings))
        results = {}
        while waiting := [pipe for _, pipe in self._workers if pipe not in results]:
            ready = multiprocessing.connection.wait(waiting, timeout=300)
            results |= {pipe: pipe.recv() for pipe in ready}
            failures = [one for one in results.values() if isinstance(one, str)]
            if failures or not ready:
                self.stop()
                raise AssertionError(failures[0] if failures else "the ranks hang")
        return [results[pipe] for _, pipe in self._workers]

    def stop(self):
        for process, _ in self._workers:
            process.kill()
            process.join()
        self._workers = []

    def _start(self):
        context, (size, stages) = multiprocessing.get_context("forkserver"), self._sizes
        context.set_forkserver_preload([__name__, "transformers.modeling_utils"])
        rendezvous, workers = f"file://{tempfile.mkdtemp(dir=self._private)}/rendezvous", []
        for rank in range(size):
            ours, theirs = context.Pipe()
            info = RankInfo(rank, size, stages, rank, size, rendezvous)
            workers.append((context.Process(target=_work, args=(info, theirs)), ours))
            workers[-1][0].start()
        return workers


@contextmanager
def rank_workers(size, stages=1):
    with tempfile.TemporaryDirectory() as private:
        workers = RankWorkers(size, stages, private)
        try:
            yield workers
        finally:
            workers.stop()


def every_way(driver):
    """For `run`: the outputs, and for each MoE layer the rank's experts and the number of all."""
    return run_every_way(driver), _held_experts(driver)


def briefly(driver):
    """As `every_way`, but only batched and chunked."""
    return driver.generate(random_prompts([1, 16, 50]), 6), _held_experts(driver)


def _held_experts(driver):
    layers = (one for one in driver.model.decoder.modules() if isinstance(one, FusedMoE))
    return [(layer.held, layer.gate.shape[0]) for layer in layers]


def _work(info, pipe):
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    cpu = torch.device("cpu")
    try:
        ranks = init_distributed(info, cpu, OutriderConfig())
        while True:
            folder, work, settings = pipe.recv()
            config = OutriderConfig.of(**{"dtype": "float32"} | settings)
            model = load_model(folder, config, ranks, cpu)
            pipe.send(work(model if isinstance(model.decoder, Encoder) else _driver(model)))
    except Exception:
        pipe.send(traceback.format_exc())


def _driver(model):
    pages, ranks = LIMITS["page_count"], model.ranks
    counts = [pages] * len(model.traits.cache_groups)
    sizes = BufferSizes(counts, max_rows=16, max_total_tokens=1024, graph_rows=(), graph_tokens=())
    runner, pipeline = ModelRunner(model, sizes), Pipeline(model)

    def launch(step):
        key = step.epoch, step.id
        output = runner.launch(step, pipeline.receive(key))
        pipeline.send(key, output.intermediate)
        result = [output.wait() if ranks.is_output_rank else None]
        dist.broadcast_object_list(result, ranks.world_size - ranks.tp_size, ranks.cpu_world_group)
        return lambda: result[0]

    options = needs_of(model.traits, pages) | {"stage_count": ranks.pp_size}
    driver = Driver(launch, **LIMITS, **options, **(ALWAYS_DRAFTS if model.draft_tokens else {}))
    driver.model, driver.runner = model, runner
    return driver
