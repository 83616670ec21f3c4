"""The scheduler's use of host memory. Random histories with it are in test_scheduler.py."""

from fake_shard import LOAD_STEPS
from histories import Rig, assert_right


def cached_for(rig, prompt, **options):
    request = rig.add(prompt, 2, **options)
    rig.finish_all()
    assert_right(request, 2)
    return request.sink.cached_tokens


def numbered(number, length=21):
    return [number % 3, number // 3 % 3, *[0] * (length - 2)]


def test_a_prefix_returns_as_far_as_it_is_the_same_and_only_within_its_scope():
    rig = Rig(page_count=12, host_page_counts=[100])
    assert [cached_for(rig, numbered(number)) for number in range(3)] == [0] * 3
    assert cached_for(rig, numbered(0), cache_scope=b"salt") == 0
    assert cached_for(rig, [*numbered(0, 13), 1, 1]) == 12
    assert cached_for(rig, numbered(1)) == 20


def test_the_host_drops_the_ends_of_its_oldest_prefixes():
    rig = Rig(page_count=11, host_page_counts=[16])
    for number in range(3):
        cached_for(rig, numbered(number))
    assert [cached_for(rig, numbered(number)) for number in (0, 3)] == [10, 0]
    assert rig.scheduler.stats.host_pages == 16


def test_running_streams_do_not_wait_for_a_load():
    rig = Rig(page_count=24, host_page_counts=[100])
    for number in range(4):
        cached_for(rig, numbered(number))
    stream = rig.add([2, 2], 12)
    rig.schedule(), rig.update()
    before, returning = len(rig.steps), rig.add(numbered(0), 2)
    rig.finish_all(depth=1)
    steps = rig.steps[before : before + LOAD_STEPS + 2]
    assert any(not transfer.to_host for transfer in steps[0].transfers)
    assert [bool(step.prefill.rows) for step in steps] == [False] * (LOAD_STEPS + 1) + [True]
    assert all(step.decode.rows for step in steps)
    assert_right(stream, 12), assert_right(returning, 2)


def test_pages_are_saved_before_the_step_that_overwrites_them():
    rig = Rig(page_count=96, host_page_counts=[400])
    for number in range(27):
        cached_for(rig, [number // 9, 0, *numbered(number, 9)] + [1] * 10)
    saves = [{p for t in step.transfers if t.to_host for p in t.pages} for step in rig.steps]
    assert sum(map(len, saves)) > 100
    for saved, step in zip(saves, rig.steps, strict=True):
        assert saved.isdisjoint(step.new_pages[0].pages)
