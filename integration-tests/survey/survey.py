"""Serves a tiny checkpoint of every causal language model in transformers: `make survey`.

Each model runs in a fork of this process, with limits on its time and memory.
"""

import argparse
import gc
import hashlib
import json
import logging
import os
import resource
import shutil
import signal
import sys
import traceback
import warnings
from collections import Counter
from pathlib import Path

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import comparing
import outrider_shard.loader.fallback  # noqa: F401  (once, and not in each fork)
import shrinking
from driving import random_prompts
from outrider_runtime.config import Tier
from outrider_runtime.errors import StartupError

REFUSED, NOT_BUILT, NOT_RUN = "refused", "no tiny checkpoint", "transformers fails"
WRONG, CRASHED = "WRONG", "CRASHED"
_CPU_SECONDS, _SECONDS, _MEMORY_BYTES = 60, 600, 6 << 30


def examine(name, scratch):
    """The outcome, which for a model that matches is its tier, and the reason for it."""
    outcome = NOT_BUILT
    try:
        folder = _checkpoint(name, scratch)
        outcome, reference = NOT_RUN, comparing.CachedReference(folder)
        reference.logprobs(*random_prompts([40]))
        outcome = CRASHED
        try:
            model = comparing.load(folder)
        except StartupError as error:
            return REFUSED, error.message
        if mismatch := reference.mismatch(comparing.serve(model)):
            return WRONG, f"{model.tier}: {mismatch}"
        return str(model.tier), model.tier_reason
    except Exception as error:
        (scratch / f"{name}.log").write_text(traceback.format_exc())
        return outcome, f"{type(error).__name__}: {error}"


def _checkpoint(name, scratch):
    recipe = (transformers.__version__, shrinking.recipe(name))
    folder = scratch / f"{name}-{hashlib.sha256(repr(recipe).encode()).hexdigest()[:8]}"
    if not folder.exists():
        shutil.rmtree(partial := scratch / f"{name}.partial", ignore_errors=True)
        shrinking.save_tiny(name, partial)
        partial.rename(folder)
    return folder


def examine_in_fork(name, scratch):
    reading, writing = os.pipe()
    if not (child := os.fork()):
        try:
            resource.setrlimit(resource.RLIMIT_CPU, (_CPU_SECONDS, _CPU_SECONDS))
            resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))
            signal.alarm(_SECONDS)
            os.write(writing, json.dumps(examine(name, scratch)).encode())
        finally:
            os._exit(0)
    os.close(writing)
    with open(reading) as pipe:
        answer = pipe.read()
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    return json.loads(answer) if answer else (CRASHED, f"its process ended with code {code}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="model types; all by default")
    parser.add_argument("--scratch", type=Path, required=True, help="for checkpoints and logs")
    arguments = parser.parse_args()
    names = arguments.names or list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
    if unknown := set(names) - set(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES):
        parser.error(f"transformers has no causal language model {min(unknown)}")
    arguments.scratch.mkdir(parents=True, exist_ok=True)
    transformers.logging.disable_progress_bar()
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    torch.set_grad_enabled(False)  # as in a shard
    gc.freeze()  # or each fork's collector would copy every page

    counts = Counter()
    for name in names:
        outcome, reason = examine_in_fork(name, arguments.scratch)
        counts[outcome] += 1
        print(f"{name:26} {outcome:19} {' '.join(reason.split())[:300]}", flush=True)
    gc.unfreeze()
    print(f"\n{len(names)} models of transformers {transformers.__version__}")
    for outcome in (*map(str, Tier), REFUSED, NOT_RUN, NOT_BUILT, WRONG, CRASHED):
        print(f"{counts[outcome]:5} {outcome}")
    batched = counts[Tier.NATIVE] + counts[Tier.PAGED]
    print(f"continuously batched: {batched} ({batched / len(names):.1%})")
    return bool(counts[WRONG] + counts[CRASHED])


if __name__ == "__main__":
    sys.exit(main())
