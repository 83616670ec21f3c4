import pytest
import torch

from driving import Driver, needs_of
from outrider_kernels.fast_paths import FastPath
from outrider_proto import generate_pb2 as pb
from outrider_runtime.config import OutriderConfig
from outrider_shard.distributed.parallel_state import ParallelState
from outrider_shard.forward.forward_pass import BufferSizes
from outrider_shard.layers.cache_spec import keeps_every_token
from outrider_shard.loader.model_loader import load_model
from outrider_shard.runner.model_runner import ModelRunner
from outrider_shard.sampling.grammar import GrammarProcessor
from tiny_tokenizers import EOS


@pytest.fixture
def serve(device):
    """Runs a model in this process, under the real scheduler.

    `extra_page_count` is for each sliding window or state group.
    """

    def serve(
        folder,
        *,
        page_count=64,
        extra_page_count=40,
        max_total_tokens=1024,
        max_prefill_tokens=40,
        costs=None,
        draft_costs=(),
        grammars=True,
        image_cache_tokens=512,
        host_page_counts=(),
        graph_rows=(1, 3, 4),
        defers_graphs=False,
        **settings,
    ):
        model = load_model(
            folder, OutriderConfig.of(**{"dtype": "float32"} | settings), ParallelState(), device
        )
        vocabulary = pb.GrammarVocabulary(
            tokenizer_json=(folder / "tokenizer.json").read_text(),
            eos_token_ids=[EOS],
            vocab_size=model.traits.vocab_size,
        )
        graphs = model.backend.supports_graphs
        groups = model.traits.cache_groups
        if isinstance(host_page_counts, int):
            host_page_counts = [host_page_counts] * len(groups)
        sizes = BufferSizes(
            [page_count if keeps_every_token(group) else extra_page_count for group in groups],
            max_rows=16,
            max_total_tokens=max_total_tokens,
            graph_rows=graph_rows if graphs else (),
            graph_tokens=(8, 32) if FastPath.PROMPT_GRAPHS in model.backend.fast_paths else (),
            image_cache_tokens=image_cache_tokens,
            host_page_counts=host_page_counts,
            defers_graphs=defers_graphs,
        )
        runner = ModelRunner(model, sizes, GrammarProcessor(vocabulary) if grammars else None)
        for cache in runner.caches:
            cache.fill_(torch.nan)
        runner.reset()
        if runner.media:
            runner.media.features.fill_(torch.nan)

        @torch.no_grad()  # as on a shard's launch thread
        def launch(step):
            if device.type == "cuda":
                torch.cuda._sleep(10_000_000)  # the host must get ahead, as with a large model
            return runner.launch(step).wait

        slot_count = model.decoder.adapters.lora_layers.slot_count if model.decoder.adapters else 0
        driver = Driver(
            launch,
            page_count,
            max_prefill_tokens=max_prefill_tokens,
            max_row_tokens=max_total_tokens,
            costs=costs,
            draft_costs=draft_costs,
            put_media=runner.media and runner.media.put,
            image_cache_tokens=image_cache_tokens,
            host_page_counts=host_page_counts,
            **needs_of(model.traits, extra_page_count) | {"adapter_slots": slot_count},
        )
        driver.model, driver.runner = model, runner
        return driver

    return serve
