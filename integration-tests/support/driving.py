"""Runs the real scheduler against any shard, with no HTTP and no clock."""

import random
from collections import deque
from copy import copy
from dataclasses import dataclass, field

from outrider_proto import generate_pb2 as pb
from outrider_router.kv_cache.manager import KVCacheManager
from outrider_router.kv_cache.radix_tree import pack
from outrider_router.scheduler.batch_limits import ShardTraits
from outrider_router.scheduler.request import Request
from outrider_router.scheduler.scheduler import Scheduler

FAST_DEVICE = pb.StepCosts(pass_seconds=0.0016)  # so a step has three passes
FULL_GROUP = pb.CacheGroup(kind=pb.CacheGroup.KIND_FULL), None  # it has the first group's pages


def window_group(window_tokens, page_count, *, is_chunked=False):
    kind = pb.CacheGroup.KIND_WINDOW
    return pb.CacheGroup(kind=kind, window_tokens=window_tokens, is_chunked=is_chunked), page_count


def state_group(page_count):
    return pb.CacheGroup(kind=pb.CacheGroup.KIND_STATE), page_count


def cross_group(page_count):
    return pb.CacheGroup(kind=pb.CacheGroup.KIND_CROSS), page_count


def draft_costs(seconds_by_count):
    return [
        pb.DraftCost(draft_tokens=count, rows=[16], seconds=[seconds], beside_prefill=True)
        for count, seconds in seconds_by_count.items()
    ]


# Options for a `Driver`. With the first, it changes among the counts as its drafts fare.
DRAFTS_THAT_MUST_PAY = {"draft_costs": draft_costs({0: 1e-3, 1: 1.05e-3, 2: 1.2e-3, 4: 1.6e-3})}
ALWAYS_DRAFTS = {"draft_costs": draft_costs({0: 2e-3, 1: 1e-3, 2: 1e-3, 4: 1e-3})}


@dataclass
class Output:
    """A sink that keeps what it is given."""

    prompt: list[int]
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    stop_after: int | None = None  # an ending that the scheduler cannot foresee
    cached_tokens: int | None = None
    error: str | None = None
    extras: list[pb.RowExtras] = field(default_factory=list)
    drafted: int = 0
    accepted: int = 0
    inputs: dict = field(default_factory=dict)  # for transformers, if the prompt has images

    @property
    def text(self):
        return self.prompt + self.token_ids

    @property
    def scores(self):
        """For each prompt token but the first: its logprob, and the top tokens."""
        scores = []
        for extras in (extras for extras in self.extras if extras.prompt_position):
            assert extras.prompt_position <= len(scores) + 1
            tops = [list(top.token_ids) for top in extras.prompt_top]
            scores[extras.prompt_position - 1 :] = zip(extras.prompt_logprobs, tops, strict=True)
        return scores

    def put(self, output):
        if output.cached_tokens is not None:
            self.cached_tokens = output.cached_tokens
        if output.error is not None:
            self.error = output.error
        self.extras += output.extras
        self.drafted += output.draft_tokens
        self.accepted += output.accepted_draft_tokens
        room = self.stop_after - len(self.token_ids) if self.stop_after else None
        self.token_ids += output.token_ids[:room]
        self.logprobs += output.logprobs[:room]
        return room if len(self.token_ids) == self.stop_after else None


class Driver:
    """`launch(step)` returns a function that waits for the step's result.

    `extra_groups` follow the first cache group, each as a `CacheGroup` and its page count.
    """

    def __init__(
        self,
        launch,
        page_count,
        *,
        page_tokens=16,
        max_rows=16,
        max_prefill_tokens=512,
        max_row_tokens=512,
        prefix_caching=True,
        extra_groups=(),
        host_page_counts=(),
        shared_pool=None,
        put_media=None,
        epoch=1,
        **options,
    ):
        self._cache_options = extra_groups, page_tokens, host_page_counts, prefix_caching
        self._shared_pool = shared_pool
        self.kv_cache = self.new_kv_cache(page_count)
        traits = ShardTraits(max_rows, max_prefill_tokens, max_row_tokens, **options)
        self.scheduler = Scheduler(self.kv_cache, traits, epoch)
        self.steps = []
        self.in_flight = deque()
        self.launch = launch
        self.put_media = put_media
        self.prepare_image = None
        self.sent_images = 0

    def new_kv_cache(self, page_count):
        extra, page_tokens, host_page_counts, prefix_caching = self._cache_options
        groups = [copy(group) for group, _ in [FULL_GROUP, *extra]]
        for group in groups:
            group.page_tokens = page_tokens
        counts = [page_count, *(count or page_count for _, count in extra)]
        return KVCacheManager(
            groups,
            counts,
            host_page_counts,
            prefix_caching=prefix_caching,
            shared_pool=self._shared_pool,
        )

    @property
    def resumptions(self):
        """How many rows came with output of their own, as after a preemption."""
        rows = [row for step in self.steps for row in step.new_rows]
        return sum(len(row.token_ids) > row.prompt_tokens for row in rows)

    @property
    def loaded_pages(self):
        transfers = (transfer for step in self.steps for transfer in step.transfers)
        return sum(len(transfer.pages) for transfer in transfers if not transfer.to_host)

    def add(self, prompt, new_tokens, sampling=None, stop_after=None, **options):
        sink = Output(list(prompt), stop_after=stop_after)
        request = Request(
            pack(prompt), len(prompt) + new_tokens, sampling or pb.Sampling(), sink, **options
        )
        self.scheduler.add_request(request)
        return request

    def add_choices(self, prompts, count, new_tokens, **options):
        """One client request, with `count` choices for each prompt."""
        requests, group = [], object()
        for prompt in prompts:
            requests.append(first := self.add(prompt, new_tokens, group=group, **options))
            for seed in range(1, count):
                requests.append(first.fork(pb.Sampling(seed=seed), Output(list(prompt))))
                self.scheduler.add_request(requests[-1])
        return requests

    def schedule(self):
        scheduled = self.scheduler.schedule()
        if self.put_media and self.send_images() and not scheduled:
            return self.schedule()
        if scheduled:
            self.steps.append(scheduled.step)
            self.in_flight.append((scheduled, self.launch(scheduled.step)))
        return scheduled and scheduled.step

    def send_images(self):
        unsent = self.scheduler.encoder_cache.take_unsent()
        for entry, wanted in unsent:
            image = self.prepare_image(wanted)
            image.name, image.epoch = entry.name, self.scheduler.epoch
            self.scheduler.encoder_cache.note_sent(entry, self.put_media(image))
        self.sent_images += len(unsent)
        return unsent

    def update(self):
        scheduled, wait = self.in_flight.popleft()
        self.scheduler.update_from_output(scheduled, wait())

    def top_up(self, depth):
        while len(self.in_flight) < depth and self.schedule():
            pass
        return len(self.in_flight)

    def finish_all(self, depth=3):
        for _ in range(100_000):
            if not self.top_up(depth):
                return
            self.update()
        raise AssertionError("the scheduler makes no progress")

    def generate(self, prompts, new_tokens, sampling=None):
        outputs = [self.add(prompt, new_tokens, sampling).sink for prompt in prompts]
        self.finish_all()
        assert [len(output.token_ids) for output in outputs] == [new_tokens] * len(outputs)
        return outputs


def needs_of(model, page_counts):
    """Options for a `Driver`, from a shard's `InfoResponse` or a `ModelTraits`.

    `page_counts` has a count for each cache group, or is one count for all but the full ones.
    """
    groups = model.cache_groups
    full = groups[0]
    counts = [page_counts] * len(groups) if isinstance(page_counts, int) else page_counts
    extra = list(zip(groups, counts, strict=True))[1:]
    return {
        "prefix_caching": full.kind == pb.CacheGroup.KIND_FULL,
        "stage_count": getattr(model, "stage_count", 1),
        "adapter_slots": getattr(model, "adapter_slots", 0),
        "extra_groups": [FULL_GROUP if g.kind == full.kind else (g, count) for g, count in extra],
        "rope_switch": model.rope_switch
        if model.rope_switch and model.rope_switch.tokens
        else None,
    }


def random_prompts(lengths, seed=0, vocab_size=500):
    draw = random.Random(seed)
    return [draw.choices(range(4, vocab_size), k=length) for length in lengths]
