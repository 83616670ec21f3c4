"""Windows, recurrent states and changing RoPE, on shards that check every slot that they read."""

import random
from functools import partial

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from driving import ALWAYS_DRAFTS, FAST_DEVICE
from fake_shard import FakeShard
from histories import Rig, assert_right, run_history
from outrider_proto import generate_pb2 as pb
from outrider_router.scheduling import side_cache
from outrider_router.scheduling.side_cache import StateCache, WindowCache


class SideShard(FakeShard):
    """A side slot holds all the tokens up to its own. A wrong read spoils the row's logprobs."""

    def __init__(self, *shape):
        super().__init__(*shape)
        self._side = {}

    def _apply(self, step):
        super()._apply(step)
        for new in step.new_rows:
            row = self.rows[new.row]
            row.side_pages, row.is_spoilt, row.sent_tokens = {}, False, len(new.token_ids)
        for added in step.new_pages[1:]:
            for row, index, page in zip(added.rows, added.indices, added.pages, strict=True):
                self.rows[row].side_pages[index] = page

    def _write(self, work):
        super()._write(work)
        self._write_side([(r, range(r.computed, r.computed + count)) for r, count in work])

    def _expect(self, row, slot, content):
        row.is_spoilt |= self._side.get(slot) != content

    def sample(self, row):
        token_id, logprob = super().sample(row)
        return token_id, logprob - row.is_spoilt


class WindowShard(SideShard):
    def __init__(self, window, *shape):
        super().__init__(*shape)
        self._window = window

    def _write_side(self, work):
        def slot(row, at):
            return row.side_pages[at // self._page_tokens], at % self._page_tokens

        for row, positions in work:
            self._side |= {slot(row, at): row.tokens[: at + 1] for at in positions}
        for row, positions in work:
            for at in range(max(positions.start - self._window + 1, 0), positions.stop):
                self._expect(row, slot(row, at), row.tokens[: at + 1])


class StateShard(SideShard):
    def _write_side(self, work):
        """The rows run side by side, so none may touch a page that another writes."""
        writers = {}
        for row, positions in work:
            for at in positions:
                assert writers.setdefault(row.side_pages[at // self._page_tokens], row) is row
        for row, positions in work:
            for at in positions:
                if at:
                    page = row.side_pages[(at - 1) // self._page_tokens]
                    assert writers.get(page, row) is row
                    self._expect(row, page, row.tokens[:at])
                self._side[row.side_pages[at // self._page_tokens]] = row.tokens[: at + 1]


class RopeShard(SideShard):
    """Its side slots are the full ones, and hold the length that their angles go by."""

    def __init__(self, switch, *shape):
        super().__init__(*shape)
        self._switch = switch

    def _angles(self, row, at, length):
        if self._switch.by_prompt:
            return max(row.prompt_tokens, at + 1, self._switch.tokens)
        return length > self._switch.tokens

    def _write_side(self, work):
        for row, positions in work:
            for at in positions:
                self._side[self._slot(row, at)] = self._angles(row, at, row.sent_tokens)

    def sample(self, row):
        for at in range(row.computed):
            self._expect(row, self._slot(row, at), self._angles(row, at, row.computed))
        return super().sample(row)


@pytest.fixture(scope="module", autouse=True)
def states_are_saved_often():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(side_cache, "_TOKENS_BETWEEN_STATES", 4)
        yield


def rig_for(kind, size, room, page_tokens, pool_tokens=96, **options):
    """`size` is the window or the switch. `room` is how many side pages there are to spare."""
    if kind == "window":
        side = WindowCache(-(-size // page_tokens) + 3 + room, page_tokens, size)
        options |= {"side": side, "new_shard": partial(WindowShard, size)}
    elif kind == "state":
        options.pop("draft_costs", None)
        options |= {"side": StateCache(3 + room, page_tokens), "new_shard": StateShard}
    else:
        switch = pb.RopeSwitch(tokens=size, by_prompt=kind == "dynamic")
        options |= {"rope_switch": switch, "new_shard": partial(RopeShard, switch)}
    return Rig(pool_tokens // page_tokens, page_tokens, **options)


KINDS = pytest.mark.parametrize("kind", ["window", "state", "longrope", "dynamic"])


@KINDS
@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(
    seed=st.integers(0, 2**32),
    size=st.integers(1, 20),
    room=st.sampled_from([0, 1, 5, 40]),
    page_tokens=st.sampled_from([1, 2, 4]),
    pool_tokens=st.sampled_from([48, 160]),
    max_rows=st.integers(1, 8),
    max_prefill_tokens=st.integers(1, 24),
    depth=st.integers(1, 5),
    prefix_caching=st.sampled_from([True, True, True, False]),
    costs=st.sampled_from([None, FAST_DEVICE]),
    failure_rate=st.sampled_from([0, 0, 0.02]),
    drafts=st.sampled_from([{}, ALWAYS_DRAFTS]),
)
def test_any_history_gives_right_outputs_and_leaks_nothing(
    kind, seed, depth, failure_rate, drafts, **options
):
    run_history(rig_for(kind, **drafts, **options), random.Random(seed), 25, depth, failure_rate)


@KINDS
def test_prefixes_are_found_again(kind):
    rig = rig_for(kind, size=9, room=40, page_tokens=2, pool_tokens=320)
    requests = run_history(rig, random.Random(0), 200, depth=3, failure_rate=0)
    assert sum(request.sink.cached_tokens or 0 for request in requests) > 100


def test_a_prefix_whose_window_was_evicted_is_computed_again_and_then_found():
    rig = rig_for("window", size=5, room=2, page_tokens=2)
    start = [0, 1, 2] * 4
    for ending, cached in (([0] * 20, 0), ([1] * 2, 0), ([2] * 2, 12)):
        request = rig.add(start + ending, 1)
        rig.finish_all()
        assert_right(request, 1)
        assert request.sink.cached_tokens == cached


def test_a_state_is_saved_where_two_prompts_part():
    rig = rig_for("state", size=0, room=9, page_tokens=2)
    for token_id, cached in enumerate([0, 0, 12]):
        request = rig.add([0, 1, 2] * 4 + [token_id] * 9, 1)
        rig.finish_all()
        assert_right(request, 1)
        assert request.sink.cached_tokens == cached


def test_a_waiting_request_starts_once_a_long_prompts_pages_have_left_the_window():
    rig = rig_for("window", size=4, room=8, page_tokens=2, pool_tokens=160)
    long, short = rig.add([0] * 26, 30), rig.add([1] * 4, 2)
    while not short.finished:
        rig.top_up(1), rig.settle()
    assert not long.finished
