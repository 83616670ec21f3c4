"""The warm-up measures the step cost model."""

from types import SimpleNamespace

import pytest

from outrider_proto import generate_pb2 as pb
from outrider_shard.runner import dummy_steps


class TimedRunner:
    """Its clock advances by what the steps would cost."""

    def __init__(self, window_keys=lambda context: 0):
        self.now, self._contexts, self._window_keys = 0.0, {}, window_keys

    def reset(self):
        self._contexts.clear()

    def launch(self, step):
        self._contexts |= {new.row: new.cached_tokens for new in step.new_rows}
        for row, count in zip(step.prefill.rows, step.prefill.token_counts, strict=True):
            self.now += count * (2e-5 + self._contexts[row] * 1e-9)
        if step.decode.rows:
            shared = sum(
                len(p.row_indices) * p.page_count * 16 for p in step.decode.shared_prefixes
            )
            own = sum(self._contexts[row] for row in step.decode.rows) - shared
            in_windows = sum(self._window_keys(self._contexts[row]) for row in step.decode.rows)
            seconds = 0.005 + own * 5e-8 + shared * 6e-9 + in_windows * 4e-7
            self.now += (1 + step.decode.extra_passes) * seconds
        return SimpleNamespace(wait=lambda: None)


def test_dummy_steps_recover_each_term_of_a_steps_cost(monkeypatch):
    runner = TimedRunner()
    monkeypatch.setattr(dummy_steps, "time", SimpleNamespace(perf_counter=lambda: runner.now))
    asked = pb.WarmupRequest(max_rows=8, max_total_tokens=4096)
    costs = dummy_steps.measure_costs(runner, asked, page_counts=[100], prefill_tokens=512)
    assert {field.name: value for field, value in costs.ListFields()} == pytest.approx(
        {
            "pass_seconds": 0.005,
            "decode_key_seconds": 5e-8,
            "shared_key_seconds": 6e-9,
            "prefill_token_seconds": 2e-5,
            "prefill_key_seconds": 1e-9,
        }
    )


@pytest.mark.parametrize(
    "window_keys", [lambda context: min(context, 1020), lambda context: context % 1024]
)
def test_a_window_or_a_chunk_does_not_count_in_the_cost_of_later_keys(monkeypatch, window_keys):
    runner = TimedRunner(window_keys)
    monkeypatch.setattr(dummy_steps, "time", SimpleNamespace(perf_counter=lambda: runner.now))
    asked = pb.WarmupRequest(max_rows=8, max_total_tokens=4096)
    costs = dummy_steps.measure_costs(runner, asked, [100, 50], prefill_tokens=512, window=1024)
    assert costs.window_tokens == 1024
    assert (costs.decode_key_seconds, costs.window_key_seconds) == pytest.approx((5e-8, 4e-7))
    assert costs.shared_key_seconds == pytest.approx(6e-9, rel=0.05)  # its last page is not shared
