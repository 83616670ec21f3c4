"""Which adapter is in which slot. It depends on the steps alone, so all ranks agree."""

import numpy as np
from torch import Tensor

from outrider_kernels.lora import NO_SLOT
from outrider_kernels.transfer import upload
from outrider_proto import generate_pb2 as pb
from outrider_shard.lora.store import AdapterStore


class LoRASlotManager:
    """Puts each row's adapter in a slot. The router admits no more than there are slots."""

    def __init__(self, store: AdapterStore | None, row_slots: Tensor) -> None:
        self._store = store
        self._row_slots = row_slots
        self._row_digests: dict[int, str] = {}
        self._slots: dict[str, int] = {}  # by digest, the one longest unused first

    def clear(self) -> None:
        """A step that failed may have filled a slot by half."""
        self._row_digests.clear()
        self._slots.clear()

    def apply(self, step: pb.Step) -> None:
        if self._store is None:
            return
        for row in step.released_rows:
            self._row_digests.pop(row, None)
        if step.new_rows:
            self._row_digests |= {new.row: new.adapter for new in step.new_rows}
            placed = [(new.row, self._slot_of(new.adapter, self._store)) for new in step.new_rows]
            rows, slots = upload(np.array(placed, np.int64).T.copy(), self._row_slots.device)
            self._row_slots[rows] = slots

    def _slot_of(self, digest: str, store: AdapterStore) -> int:
        if not digest:
            return NO_SLOT
        if (slot := self._slots.pop(digest, None)) is None:
            if (slot := len(self._slots)) == store.lora_layers.slot_count:
                in_use = set(self._row_digests.values())
                slot = self._slots.pop(next(held for held in self._slots if held not in in_use))
            store.lora_layers.fill(slot, store.prepared[digest])
        self._slots[digest] = slot
        return slot
