"""What a scheduler must know of its shards, beside their pages."""

from collections.abc import Sequence
from typing import NamedTuple

from outrider_proto import generate_pb2 as pb


class ShardTraits(NamedTuple):
    max_rows: int
    max_prefill_tokens: int
    max_row_tokens: int  # drafts too stay within these
    adapter_slots: int = 0
    image_cache_tokens: int = 0
    stage_count: int = 1
    rope_switch: pb.RopeSwitch | None = None
    costs: pb.StepCosts | None = None
    draft_costs: Sequence[pb.DraftCost] = ()
