"""Programmatic dependent launch (PDL): a kernel starts while the previous one still runs.

Before `pdl_wait`, a kernel may read only what was written before the forward pass began, and may
write nothing. Every program must call it, even one with no work: the next kernel waits only for
this one, and relies on it to have waited for all earlier ones.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


def launch_options(pdl: bool) -> dict[str, bool]:
    """For a kernel with a `PDL` argument."""
    return {"PDL": pdl, "launch_pdl": pdl}


@triton.jit
def pdl_wait(PDL: tl.constexpr) -> None:
    if PDL:
        gdc_launch_dependents()
        gdc_wait()
