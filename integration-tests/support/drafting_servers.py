"""Real servers that draft whatever their timings say, and whose shard dies at a known step."""

from contextlib import contextmanager

from servers import launched

# A tiny model's timings are mostly noise, so they are replaced by some at which drafts pay.
_IN_THE_ROUTER = """
import os, pathlib, signal, sys

if "outrider_router" in sys.orig_argv:
    from outrider_router.scheduler.scheduler import Scheduler
    from outrider_router.scheduler.step_budget import StepBudget

    victim, passes = pathlib.Path(__file__).with_name("victim"), []
    usual_set, usual_update = StepBudget.set_draft_costs, Scheduler.update_from_output

    def set_costs(self, measured):
        for cost in measured:
            cost.seconds[:] = [0.02 if cost.draft_tokens else 0.04] * len(cost.rows)
        usual_set(self, measured)

    def update(self, output, result):
        result.seconds = 0
        if any(result.accepted_drafts) and victim.exists():
            passes.append(result.id)
            if len(passes) == 3:
                os.kill(int(victim.read_text()), signal.SIGKILL)
        usual_update(self, output, result)

    StepBudget.set_draft_costs, Scheduler.update_from_output = set_costs, update
"""


@contextmanager
def always_drafting(model, folder, *flags):
    """After the client's `doom_shard()`, the third step that accepts a draft kills the shard."""
    (folder / "sitecustomize.py").write_text(_IN_THE_ROUTER)
    with launched(model, *flags, env={"PYTHONPATH": str(folder)}) as client:
        (shard,) = client.process.components("shard")
        client.doom_shard = lambda: (folder / "victim").write_text(str(shard.pid))
        yield client
