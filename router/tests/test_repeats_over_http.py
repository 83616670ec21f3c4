"""What a client sees when a step gives it several tokens."""

import pytest

from outrider_proto import generate_pb2 as pb


@pytest.fixture(scope="module")
def router(start_router):
    with start_router("byte_level", costs=pb.StepCosts(pass_seconds=1e-4)) as router:
        yield router


def test_a_stop_within_a_step_drops_the_rest(router):
    router.force("1234567890")
    assert router.four_ways(stop=["4"]) == (("1234", "stop_sequence"), ("123", "stop"))
    assert max(step.decode.extra_passes for step in router.shard.steps) == 7


@pytest.mark.parametrize(("stop", "status"), [("4", 200), ("5", 422)])
def test_a_dead_end_counts_only_if_the_output_reaches_it(router, monkeypatch, stop, status):
    def dead_end_at_the_fifth_token(step, result):
        if step.decode.extra_passes == 7:
            result.extras[0].error, result.extras[0].tokens_before_error = "no way on", 3

    router.force("1234567890")
    monkeypatch.setattr(router.shard, "after_step", dead_end_at_the_fifth_token)
    parameters = {"stop": [stop], "max_new_tokens": 9}
    response = router.post("/generate", json={"inputs": "Salt", "parameters": parameters})
    assert response.status_code == status
