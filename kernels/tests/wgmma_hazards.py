"""Finds, in a Hopper kernel's machine code, writes to registers that a `wgmma` may still read.

Triton can leave a dot whose left operand is in registers running across a loop's back edge, and
ptxas then reuses those registers. The result is wrong only sometimes, and never in the interpreter.
"""

import re
import subprocess
from tempfile import NamedTemporaryFile

import triton


def wgmma_hazards(cubin: bytes) -> list[str]:
    with NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        sass = subprocess.check_output(
            [triton.knobs.nvidia.nvdisasm.path, "-c", file.name], text=True
        )
    hazards = []
    # Only a conditional branch ends a loop; the others return from code that was moved out of line.
    for branch in re.finditer(r"@\S+ BRA.*`\((\S+)\)", sass):
        if 0 <= (start := sass.find(f"\n{branch[1]}:")) < branch.start():
            body = re.findall(r"\*/\s+(?:@\S+ )?(\S.*);", sass[start : branch.start()])
            hazards += _early_writes(body * 2)
    return hazards


def _early_writes(instructions: list[str]) -> list[str]:
    groups: list[set[int]] = [
        set()
    ]  # the operands of each commit group in flight; the last is open
    writes = []
    for one in instructions:
        if re.match(r"[HIQ]GMMA", one):
            if operand := re.match(r"\S+ R\d+, R(\d+)", one):
                groups[-1].update(range(int(operand[1]), int(operand[1]) + 4))
            if "gsb0" in one:
                groups.append(set())
        elif wait := re.match(r"WARPGROUP\.DEPBAR\.LE gsb0, (\w+)", one):
            groups = groups[-1 - int(wait[1], 16) :]
        elif (target := re.match(r"\S+ R(\d+)", one)) and int(target[1]) in set().union(*groups):
            writes.append(one)
    return writes
