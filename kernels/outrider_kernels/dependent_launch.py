"""Programmatic dependent launch: a kernel starts while the one before it still runs.

Until `await_inputs`, a kernel may read only what was written before the forward pass began, and
may write nothing. Every program must call it, also one with no work: the next kernel waits only
for this one, and counts on it to have waited for all before.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


def launch_options(dependent: bool) -> dict[str, bool]:
    """For a kernel with a `DEPENDENT` argument."""
    return {"DEPENDENT": dependent, "launch_pdl": dependent}


@triton.jit
def await_inputs(DEPENDENT: tl.constexpr) -> None:
    if DEPENDENT:
        gdc_launch_dependents()
        gdc_wait()
