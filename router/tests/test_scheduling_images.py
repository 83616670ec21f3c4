"""Images in the scheduler, on a shard that checks what it holds whenever it reads one."""

import hashlib
import random
from functools import partial

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from driving import ALWAYS_DRAFTS, FAST_DEVICE, FULL_GROUP, window_group
from histories import Rig, assert_right, run_history
from multi_group_shard import MultiGroupShard
from outrider_proto import generate_pb2 as pb
from outrider_router.scheduler.crash_isolation import MAX_FAILED_STEPS
from outrider_router.scheduler.encoder_cache import MAX_UNENCODED
from outrider_router.scheduler.request import MediaItem, MediaSpan
from shared_pools import OverlaidShard, shared_options

IMAGE = 50
FIRST_PICTURE = 100  # in a prompt, a run of this or a higher number stands for that picture
COST = 20


def size_of(picture):
    return (2, 7, 7)[(picture - FIRST_PICTURE) % 3]


def shown(number):
    return [FIRST_PICTURE + number] * size_of(FIRST_PICTURE + number)


class SeeingShard(MultiGroupShard):
    """A span's `columns` tell it which picture is meant."""

    def __init__(self, capacity, is_indivisible, *shape, **options):
        super().__init__(*shape, **options)
        self.pictures, self.cost_left = {}, {}
        self._capacity, self._is_indivisible = capacity, is_indivisible

    def put(self, image, epoch):
        self.pictures[image.name], self.cost_left[image.name] = (image.shape[0], epoch), COST
        return COST

    def _apply(self, step):
        self.pictures = {name: one for name, one in self.pictures.items() if one[1] >= step.epoch}
        for name in step.dropped_media:
            self.pictures.pop(name, None)
        for encode in step.encodes:
            assert encode.name in self.pictures
            assert 0 < encode.cost <= self.cost_left[encode.name]
            self.cost_left[encode.name] -= encode.cost
        held = [own for name, (own, _) in self.pictures.items() if not self.cost_left[name]]
        assert sum(map(size_of, held)) <= self._capacity
        super()._apply(step)
        for new in step.new_rows:
            row = self.rows[new.row]
            row.media = new.media
            for span in new.media:
                assert set(row.tokens[span.start : span.end]) == {IMAGE}
                row.tokens[span.start : span.end] = [span.token_id] * (span.end - span.start)

    def _write(self, work):
        for row, count in work:
            start, end = row.computed, row.computed + count
            for span in (s for s in row.media if s.start < end and start < s.end):
                assert (self.pictures[span.name][0], self.cost_left[span.name]) == (
                    span.token_id,
                    0,
                )
                assert not self._is_indivisible or (start <= span.start and span.end <= end)
        super()._write(work)


class OverlaidSeeingShard(SeeingShard, OverlaidShard):
    """Its cache groups share one memory."""


class ImageRig(Rig):
    """Images take a while to reach the shard. With a seed, prompts get some of their own accord."""

    def __init__(self, *shape, capacity=64, is_indivisible=False, windows=(), seed=None, **more):
        new_shard = partial(SeeingShard, capacity, is_indivisible)
        if shared := more.get("shared_pool"):
            new_shard = partial(OverlaidSeeingShard, capacity, is_indivisible, shared)
        else:
            more["extra_groups"] = [  # a window of None is full attention
                window_group(size, -(-(size + 7) // shape[1]) + 4) if size else FULL_GROUP
                for size in windows
            ]
        super().__init__(*shape, new_shard, image_cache_tokens=capacity, put_media=True, **more)
        self.broken = set()
        self._capacity, self._is_indivisible = capacity, is_indivisible
        self._adds_pictures = seed is not None
        self._draw = random.Random(seed or 0)
        self._on_the_way = []

    def add(self, prompt, *others, **options):
        meant, spans = [], []
        while (at := len(meant)) < len(prompt):
            picture = prompt[at]
            if self._adds_pictures and picture == 2:
                picture = FIRST_PICTURE + sum(prompt[max(at - 2, 0) : at]) % 5
            size, room = size_of(picture), self._capacity - sum(b - a for _, a, b in spans)
            if picture >= FIRST_PICTURE and size <= min(len(prompt) - at, room):
                digest = hashlib.sha256(b"%d" % picture).digest()
                image = MediaItem(len(spans) + 1, digest, size, b"", picture, self._is_indivisible)
                spans.append(MediaSpan(image, at, at + size))
                meant += [picture] * size
            else:
                meant.append(picture % 3)
        typed = [IMAGE if token >= FIRST_PICTURE else token for token in meant]
        request = super().add(typed, *others, media=spans, **options)
        request.sink.prompt = meant
        return request

    def send_images(self):
        unsent = self.scheduler.encoder_cache.take_unsent()
        self.sent_images += len(unsent)
        self._on_the_way += [(*one, self.scheduler.epoch) for one in unsent]
        if not self._on_the_way or self._draw.random() < 0.5:
            return bool(self._on_the_way)
        entry, wanted, epoch = self._on_the_way.pop(self._draw.randrange(len(self._on_the_way)))
        image = pb.Media(name=entry.name, shape=[wanted.token_id])
        if image.shape[0] in self.broken:
            self.scheduler.reject_media(entry, "broken")
        else:
            self.scheduler.encoder_cache.note_sent(entry, self.shard.put(image, epoch))
        return True

    def crash(self, page_count=None):
        self._on_the_way.clear()
        super().crash(page_count)

    def assert_no_page_leaked(self):
        """Nor room for images: one prompt can take all of it."""
        assert self.scheduler.stats.waiting == 0
        self._adds_pictures, count = False, min(self._capacity, 40) // 2
        request = self.add([t for i in range(count) for t in shown(30 + 3 * i)], 1)
        self.finish_all()
        assert_right(request, 1)
        assert not any(self.shard.cost_left[name] for name in self.shard.pictures)
        super().assert_no_page_leaked()

    def answer(self, prompt, **options):
        request = self.add(prompt, 3, **options)
        self.finish_all()
        assert_right(request, 3)
        return request.sink


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(
    seed=st.integers(0, 2**32),
    page_tokens=st.sampled_from([1, 2, 4]),
    pool_tokens=st.sampled_from([48, 160]),
    capacity=st.sampled_from([8, 16, 40]),
    is_indivisible=st.booleans(),
    windows=st.sampled_from([(), (), [3], [12], [12, None, 3]]),
    max_rows=st.integers(1, 8),
    max_prefill_tokens=st.integers(1, 24),
    depth=st.integers(1, 5),
    stage_count=st.sampled_from([1, 1, 2, 3]),
    prefix_caching=st.sampled_from([True, True, True, False]),
    costs=st.sampled_from([None, FAST_DEVICE]),
    failure_rate=st.sampled_from([0, 0, 0.02]),
    drafts=st.sampled_from([{}, ALWAYS_DRAFTS]),
    host_page_counts=st.sampled_from([(), (), [9] * 4, [99] * 4]),
)
@pytest.mark.slow
def test_any_history_gives_right_outputs_and_leaks_nothing(
    seed, page_tokens, pool_tokens, depth, failure_rate, drafts, **options
):
    rig = ImageRig(pool_tokens // page_tokens, page_tokens, seed=seed, **drafts, **options)
    run_history(rig, random.Random(seed), 25, depth, failure_rate)


@pytest.mark.parametrize("seeds", [range(3), pytest.param(range(3, 30), marks=pytest.mark.slow)])
def test_so_does_one_in_which_a_window_shares_the_memory(seeds):
    for seed in seeds:
        draw = random.Random(seed)
        groups = [window_group(draw.choice([3, 12]), 1)]
        page_count, options = shared_options(draw.choice([12, 16]), 1, groups, 4, image_tokens=7)
        shape = page_count, options.pop("page_tokens")
        rig = ImageRig(*shape, seed=seed, is_indivisible=draw.random() < 0.5, **options)
        run_history(rig, draw, 40, draw.randint(1, 3), 0)


def test_the_histories_reach_hits_evictions_and_preemptions():
    rig = ImageRig(32, 2, seed=0, capacity=16, max_prefill_tokens=5)
    requests = run_history(rig, random.Random(0), 200, depth=3, failure_rate=0)
    rows = [row for step in rig.steps for row in step.new_rows]
    assert 20 < rig.sent_images < sum(len(request.media) for request in requests) / 2
    assert any(step.dropped_media for step in rig.steps)
    assert any(row.media and len(row.token_ids) > row.prompt_tokens for row in rows)
    assert any(span.start < row.cached_tokens < span.end for row in rows for span in row.media)


def test_an_image_is_sent_only_if_neither_cache_has_it():
    rig = ImageRig(64, 2, capacity=7)
    rig.answer([0, *shown(1), 0])
    assert rig.answer([1, *shown(1), 0]).cached_tokens == 0
    assert rig.sent_images == 1
    rig.answer([2, *shown(2), 0])  # which takes its room
    assert rig.answer([0, *shown(1), 1]).cached_tokens == 8
    assert rig.sent_images == 2
    rig.answer([2, 2, *shown(1), 1])
    assert rig.sent_images == 3


@pytest.mark.parametrize("windows", [(), [12], [12, None, 5]])
@pytest.mark.parametrize("lead", range(4))
def test_a_second_question_needs_no_image_wherever_in_a_page_that_ends(lead, windows):
    rig = ImageRig(64, 4, capacity=7, is_indivisible=True, windows=windows)
    rig.answer([*[0] * lead, *shown(1), 0, 0, 0])
    rig.answer([*shown(0), 2])  # which takes its room
    assert rig.answer([*[0] * lead, *shown(1), 1, 1]).cached_tokens == lead + 7
    assert rig.sent_images == 2


def test_a_small_image_passes_a_large_one():
    rig = ImageRig(64, 2, max_prefill_tokens=4)
    large, small = rig.add([*shown(1), 0], 1), rig.add([*shown(2), 0], 1)
    rig.scheduler.schedule()
    for (entry, wanted), work in zip(
        rig.scheduler.encoder_cache.take_unsent(), (400, 8), strict=True
    ):
        rig.shard.put(pb.Media(name=entry.name, shape=[wanted.token_id]), rig.scheduler.epoch)
        rig.shard.cost_left[entry.name] = work
        rig.scheduler.encoder_cache.note_sent(entry, work)
    while not small.finished:
        rig.top_up(1), rig.update()
    assert len(rig.steps) < 12
    rig.finish_all()
    assert_right(large, 1)


def test_scopes_share_no_image():
    rig = ImageRig(64, 2)
    for scope in (b"a", b"b", b"a"):
        rig.answer([*shown(1), 0], cache_scope=scope)
    assert rig.sent_images == 2


def test_encoding_shares_a_steps_budget_with_prompts_while_streams_go_on():
    rig = ImageRig(128, 2, max_prefill_tokens=4)
    rig.add([0], 60), rig.schedule()
    seeing, long = rig.add([*shown(1), *shown(2), 0], 1), rig.add([1] * 40, 1)
    while not (seeing.finished and long.finished):
        rig.top_up(1), rig.update()
    steps = rig.steps[1:]
    assert all(0 in step.decode.rows for step in steps)
    assert {sum(s.prefill.token_counts) + sum(e.cost for e in s.encodes) for s in steps} <= {3, 4}
    kinds = "".join("e" if step.encodes else "p" for step in steps)
    assert "epepepep" in kinds


def test_only_a_few_images_wait_as_pixels():
    rig = ImageRig(128, 2, capacity=1000, max_prefill_tokens=1)
    for number in range(3 * MAX_UNENCODED):
        rig.add([*shown(3 * number), 0], 1)
    while rig.top_up(1):
        rig.update()
        assert rig.sent_images - list(rig.shard.cost_left.values()).count(0) <= MAX_UNENCODED
    assert rig.sent_images == 3 * MAX_UNENCODED


def test_a_broken_image_fails_those_who_sent_it_and_nobody_else():
    rig = ImageRig(64, 2)
    rig.broken.add(FIRST_PICTURE + 2)
    prompts = ([*shown(1), *shown(2)], shown(2), [*shown(1), 0], [0, 1])
    requests = [rig.add(prompt, 3) for prompt in prompts]
    rig.finish_all()
    assert [r.sink.error for r in requests] == ["image 2: broken", "image 1: broken", None, None]
    for request in requests[2:]:
        assert_right(request, 3)
    rig.assert_no_page_leaked()


@pytest.mark.parametrize("depth", [1, 4])
def test_an_image_that_keeps_crashing_the_shard_fails_alone(depth):
    rig = ImageRig(64, 2, max_prefill_tokens=8)
    others = [rig.add([0, 1], 30), rig.add([*shown(1), 0], 30)]
    culprit = rig.add([*shown(1), *shown(2)], 3)
    others.append(rig.add([*shown(4), 0], 30))
    while rig.top_up(depth):
        (scheduled, _), *_ = rig.in_flight
        if any(
            one.name.startswith(culprit.media[1].item.digest.hex())
            for one in scheduled.step.encodes
        ):
            rig.crash()
        else:
            rig.update()
    assert (culprit.sink.error, culprit.crash_record.solo_failures) == ("crash", MAX_FAILED_STEPS)
    for request in others:
        assert_right(request, 30)
    rig.assert_no_page_leaked()
