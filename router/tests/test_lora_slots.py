"""The scheduler with more adapters than slots."""

import random

from driving import Driver
from fake_shard import FakeShard
from outrider_router.scheduler.lora_slots import MAX_PASSING


def driver_with(slots, page_count=64):
    shard, rows = FakeShard(page_count, 16), {}

    def launch(step):
        for row in step.released_rows:
            del rows[row]
        rows.update({new.row: new.adapter for new in step.new_rows})
        assert len(set(rows.values()) - {""}) <= slots
        return shard.launch(step)

    return Driver(launch, page_count, adapter_slots=slots)


def test_any_mix_ends_within_its_slots():
    draw, driver = random.Random(0), driver_with(2, page_count=12)
    requests = []
    for _ in range(300):
        prompt, adapter = [5] * draw.randint(1, 40), draw.choice(["", *"abcde"])
        requests.append(driver.add(prompt, draw.randint(1, 120), adapter=adapter))
        if draw.random() < 0.2:
            driver.scheduler.finish_request(draw.choice(requests))
        if driver.top_up(3):
            driver.update()
    driver.finish_all()
    assert driver.resumptions > 0
    assert all(request.finished and request.sink.error is None for request in requests)


def test_others_pass_a_request_that_waits_for_a_slot_but_not_for_ever():
    driver = driver_with(1)
    driver.add([5], 4, adapter="busy")
    waiting, passed = driver.add([5], 1, adapter="rare"), 0
    while not waiting.admissions:
        base, busy = (driver.add([6], 4, adapter=adapter) for adapter in ("", "busy"))
        driver.schedule()
        driver.update()
        assert base.admissions
        passed += busy.admissions
        assert passed <= MAX_PASSING
    assert passed == MAX_PASSING
