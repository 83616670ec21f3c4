"""The scheduler's steps for several stages. Random histories with them are in test_scheduler.py."""

from collections import deque

import pytest

from driving import FAST_DEVICE
from histories import Rig, assert_right

ROUND_TRIP = 0.1  # in the time of one stage's pass


def busy_share(rig, stages):
    """Of the last stage's time, on a clock of the test's own."""
    free_at, results_at, now = [0.0] * stages, deque(), 0.0
    while True:
        while len(rig.in_flight) <= stages and rig.schedule():
            at = now
            for stage in range(stages):
                at = free_at[stage] = max(at, free_at[stage]) + 1
            results_at.append(at + ROUND_TRIP)
        if not rig.in_flight:
            return len(rig.steps) / now
        now = results_at.popleft()
        rig.update()


@pytest.mark.parametrize("stages", [2, 3, 4])
def test_decoding_rows_keep_every_stage_busy_in_steps_of_equal_size(stages):
    rig = Rig(page_count=400, stage_count=stages, costs=FAST_DEVICE)
    requests = [rig.add([number % 3], 50) for number in range(12)]
    assert busy_share(rig, stages) > 0.9
    assert {len(step.decode.rows) for step in rig.steps[1 : -2 * stages]} == {12 // stages}
    for request in requests:
        assert_right(request, 50)


def test_so_do_the_chunks_of_one_prompt():
    rig = Rig(page_count=100, stage_count=4, max_prefill_tokens=4)
    request = rig.add([0, 1, 2] * 60, 1)
    assert busy_share(rig, 4) > 0.9
    assert_right(request, 1)
