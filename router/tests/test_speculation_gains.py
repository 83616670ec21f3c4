"""What drafts gain or lose, with the real scheduler on a simulated clock.

The costs are about those of a 9B model on an H100.
"""

import math
import random
from collections import Counter
from itertools import chain

import pytest

from driving import Driver, random_prompts
from outrider_proto import generate_pb2 as pb

PASS, TOKEN, KEY = 5.6e-3, 22e-6, 1e-8
STEP_COSTS = pb.StepCosts(pass_seconds=PASS, prefill_token_seconds=TOKEN, decode_key_seconds=KEY)
ROWS = [1, 4, 16, 32, 64]
# What proposing takes, by the number of drafts. Each has the lengths that its shard offers.
HEAD = {count: count * 0.4e-3 for count in (0, 1, 2, 3)}
BLOCK = {count: bool(count) * 0.9e-3 for count in (0, 1, 2, 4, 8, 15)}
GOOD, USELESS = [0.85] * 15, [0] * 15
ALWAYS_TWO = [1, 1, 0]  # as with --fixed-acceptance-length 3


def pass_seconds(drafter, rows, drafts, prompt_tokens=0):
    """From bound by memory to bound by arithmetic."""
    return math.hypot(PASS, (rows * (1 + drafts) + prompt_tokens) * TOKEN) + drafter[drafts]


class Simulation(Driver):
    """`rates` are those at which a draft is accepted, by position, if those before it were."""

    def __init__(self, drafter, rates, *, may_draft=True, **options):
        costs = [
            pb.DraftCost(
                draft_tokens=count,
                rows=ROWS,
                seconds=[pass_seconds(drafter, rows, count) for rows in ROWS],
                beside_prefill=count == min(max(drafter), 4),
            )
            for count in drafter
        ]
        limits = {"max_rows": 256, "max_prefill_tokens": 8192, "max_row_tokens": 2**16}
        options |= {"costs": STEP_COSTS, "draft_costs": costs if may_draft else ()}
        super().__init__(self._launch, 20_000, **limits | options)
        self.rates, self.seconds, self.step_seconds = rates, 0.0, []
        self._drafter, self._draw, self._rows = drafter, random.Random(0), {}

    def _accepted(self, drafts):
        rejected = (i for i in range(drafts) if self._draw.random() >= self.rates[i])
        return next(rejected, drafts)

    def _launch(self, step):
        rows, drafts, chunks = self._rows, step.decode.draft_tokens, step.prefill.token_counts
        passes = 1 + step.decode.extra_passes
        rows |= {new.row: [new.cached_tokens, len(new.token_ids)] for new in step.new_rows}
        seconds = pass_seconds(self._drafter, len(step.decode.rows), drafts, sum(chunks))
        seconds += KEY * sum(rows[row][0] for row in step.decode.rows)
        seconds *= passes
        accepted = [[self._accepted(drafts) for _ in range(passes)] for _ in step.decode.rows]
        counts = [passes + sum(by_pass) for by_pass in accepted]
        for row, count in zip(
            [*step.prefill.rows, *step.decode.rows], [*chunks, *counts], strict=True
        ):
            rows[row][0] += count
        counts[:0] = [int(rows[row][0] == rows[row][1]) for row in step.prefill.rows]
        self.seconds += seconds
        self.step_seconds.append(seconds)
        zeros = [0] * sum(counts)
        return lambda: pb.StepResult(
            token_counts=counts,
            token_ids=zeros,
            logprobs=zeros,
            accepted_drafts=chain(*accepted) if drafts else (),
            seconds=seconds,
        )

    def serve(self, clients, requests, prompt_tokens, new_tokens):
        """Each client sends its next request when its last has ended. Returns the seconds."""
        draw, running, start = random.Random(1), [], self.seconds
        while requests or running:
            while requests and len(running) < clients:
                prompt = [draw.randrange(2**30)] * round(prompt_tokens * draw.uniform(0.5, 1.5))
                running.append(self.add(prompt, round(new_tokens * draw.uniform(0.5, 1.5))))
                requests -= 1
            self.top_up(2)
            self.update()
            running = [request for request in running if not request.finished]
        return self.seconds - start

    def lengths(self):
        return [step.decode.draft_tokens for step in self.steps if step.decode.rows]


def gain(drafter, rates, *load):
    plain, drafting = (
        Simulation(drafter, rates, may_draft=on).serve(*load) for on in (False, True)
    )
    return plain / drafting


def best_gain(drafter, rates):
    """For one row, with the best fixed length."""
    return max(
        sum(math.prod(rates[:kept]) for kept in range(count + 1))
        * pass_seconds(drafter, 1, 0)
        / pass_seconds(drafter, 1, count)
        for count in drafter
    )


@pytest.mark.parametrize(
    ("drafter", "rates"),
    [
        (HEAD, GOOD),
        (HEAD, ALWAYS_TWO),
        (HEAD, [0.7, 0.2, 0.1]),
        (HEAD, [0.3] * 3),
        (BLOCK, GOOD),
        (BLOCK, [0.9 - 0.05 * position for position in range(15)]),
    ],
)
def test_one_user_gets_nearly_the_gain_of_the_best_length(drafter, rates):
    assert gain(drafter, rates, 1, 4, 100, 500) > 0.94 * best_gain(drafter, rates)


def test_eight_users_gain_too_though_their_prompts_keep_coming():
    assert gain(HEAD, ALWAYS_TWO, 8, 32, 512, 256) > 2


@pytest.mark.parametrize("rates", [USELESS, [0.25] * 3, GOOD], ids=["useless", "poor", "good"])
@pytest.mark.parametrize(
    "load",
    [
        (1, 40, 100, 12),
        (8, 24, 512, 128),
        (48, 96, 300, 100),
        (24, 60, 4000, 24),
    ],
    ids=["short answers", "eight", "dozens", "long prompts"],
)
def test_no_load_gets_slower(load, rates):
    assert gain(HEAD, rates, *load) > 0.98


@pytest.mark.slow
@pytest.mark.parametrize("rates", [USELESS, [0.25] * 3], ids=["useless", "poor"])
def test_a_mostly_full_server_does_not_get_slower(rates):
    assert gain(HEAD, rates, 128, 256, 300, 150) > 0.99


def test_a_full_server_drafts_nothing():
    simulation = Simulation(HEAD, GOOD)
    simulation.generate(random_prompts([20] * 65), 30)
    assert set(simulation.lengths()) == {0}


@pytest.mark.parametrize(("drafter", "longest"), [(HEAD, 3), (BLOCK, 15)])
@pytest.mark.parametrize("before", [GOOD, USELESS], ids=["good", "useless"])
def test_a_new_request_soon_has_the_best_length(drafter, longest, before):
    simulation = Simulation(drafter, before)
    simulation.serve(1, 1, 100, 300)
    simulation.rates = [0.95] * 15
    simulation.steps.clear()
    simulation.serve(1, 1, 100, 1000)
    assert simulation.lengths().index(longest) <= (0 if before is GOOD else 30)


def beside_chunks(simulation):
    steps = zip(simulation.steps, simulation.step_seconds, strict=True)
    return [(step, seconds) for step, seconds in steps if step.prefill.rows and step.decode.rows]


def test_drafts_go_on_beside_a_long_prompt_whose_chunks_leave_them_the_time():
    simulation = Simulation(BLOCK, [0.95] * 15)
    for prompt in random_prompts([20] * 8):
        simulation.add(prompt, 1000)
    for _ in range(10):
        simulation.top_up(2), simulation.update()
    simulation.add([7] * 20_000, 1)
    simulation.finish_all(2)
    *whole, _ = beside_chunks(simulation)
    assert len(whole) > 4
    for step, seconds in whole:
        tokens = step.prefill.token_counts[0] + 8 * (1 + step.decode.draft_tokens)
        assert (step.decode.draft_tokens, tokens % 1024) == (4, 0)
        assert seconds < 0.075


def test_drafts_go_on_while_requests_wait_for_a_row():
    simulation = Simulation(HEAD, GOOD, max_rows=2)
    simulation.serve(10, 10, 50, 200)
    assert Counter(simulation.lengths()).most_common(1)[0][0] == 3
    assert any(step.decode.draft_tokens for step, _ in beside_chunks(simulation))


@pytest.mark.parametrize(("spare_tokens", "most"), [(3, 0), (0, 3)])
def test_a_request_at_the_length_limit_shortens_few_passes_of_the_others(spare_tokens, most):
    """The shard's rows are longer than --max-total-tokens if the model's context allows it."""
    simulation = Simulation(HEAD, [1] * 3, max_row_tokens=1000 + spare_tokens)
    simulation.add([5] * 10, 900)
    for left in range(20, 24):
        simulation.top_up(2), simulation.update()
        simulation.steps.clear()
        request = simulation.add([left] * (1000 - left), left)
        while not request.finished:
            simulation.top_up(2), simulation.update()
        assert sum(length < 3 for length in simulation.lengths()) <= most
