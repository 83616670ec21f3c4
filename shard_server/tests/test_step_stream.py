"""Real shard processes when a step fails or a stream breaks."""

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from driving import random_prompts
from matching import Reference, assert_greedy_match
from outrider_proto import generate_pb2 as pb
from servers import wait_until
from shard_group import Stream, shard_group

PROMPTS = random_prompts([20, 40])


@pytest.fixture(scope="module")
def one_shard(checkpoint):
    with shard_group(checkpoint("tiny-llama"), 1) as group:
        group.warm_up(128)
        yield group


def opening_step(epoch, token_count=2):
    return pb.Step(
        epoch=epoch,
        new_rows=[pb.NewRow(row=0, token_ids=[5, 6], prompt_tokens=2)],
        new_pages=[pb.NewPages(rows=[0], indices=[0], pages=[0])],
        prefill=pb.Prefill(rows=[0], token_counts=[token_count]),
    )


def test_standard_health_checks_are_answered(one_shard):
    health = health_pb2_grpc.HealthStub(one_shard.channels[0])
    assert health.Check(health_pb2.HealthCheckRequest()).status == 1


def test_after_a_failed_step_the_rest_of_its_epoch_is_refused(one_shard):
    epoch = one_shard.next_epoch()
    stream = Stream(one_shard.stubs[0])
    steps = [
        opening_step(epoch, 99),
        opening_step(epoch),
        opening_step(epoch + 1),
        opening_step(epoch),
    ]
    for step in steps:
        stream.send(step)
    assert [next(stream.results).HasField("error") for _ in steps] == [True, True, False, True]
    stream.close()
    assert one_shard.stubs[0].Info(pb.InfoRequest()).epoch == epoch + 1


def test_outputs_are_right_after_a_failed_step(one_shard, checkpoint):
    def spoil_the_second_chunk(step):
        if step.id == 1:
            step.prefill.token_counts[0] = 99
        return step

    with one_shard.driver(tamper=spoil_the_second_chunk, max_prefill_tokens=24) as driver:
        outputs = driver.generate(PROMPTS, 12)
    assert driver.steps[-1].epoch == driver.steps[0].epoch + 1
    assert_greedy_match(Reference(checkpoint("tiny-llama")), outputs)


@pytest.mark.slow
def test_ranks_survive_a_broken_stream_and_end_together_after_a_fault(checkpoint):
    with shard_group(checkpoint("tiny-llama"), 2) as group:
        group.warm_up(128)
        for stub, page_count in zip(group.stubs, (128, 64), strict=True):
            stream = Stream(stub)  # a step that reaches this rank and not the other
            stream.send(opening_step(epoch := group.next_epoch()))
            wait_until(lambda: group.next_epoch() > epoch)
            with group.driver(page_count) as driver:
                outputs = driver.generate(PROMPTS, 6)
            assert next(stream.results).HasField("error")
            stream.close()
            assert_greedy_match(Reference(checkpoint("tiny-llama")), outputs)

        epoch = group.next_epoch()
        streams = [Stream(stub) for stub in group.stubs]
        streams[0].send(opening_step(epoch))
        streams[1].send(opening_step(epoch, 99))
        with pytest.raises(grpc.RpcError):
            next(streams[0].results)
        assert [process.popen.wait(30) for process in group.processes] == [1, 1]
