"""Image inputs by token: feature slots, M-RoPE positions and bidirectional attention spans."""

from dataclasses import replace

import numpy as np

from outrider_proto import generate_pb2 as pb
from outrider_shard.batch.image_store import ImageStore
from outrider_shard.batch.input_batch import ForwardBatch, ImageBatch, InputBatch, Ints
from outrider_shard.layers.model_input import NO_FEATURE

# The rows of a description: those of `ImageBatch.columns`, then how far ahead a token sees.
_SLOT, _TIME, _HEIGHT, _WIDTH, _AHEAD = range(5)


class ImageRows:
    """Keeps those inputs for each row with images, and adds them to forward batches."""

    def __init__(self, info: pb.VisionInfo, store: ImageStore | None, inputs: InputBatch) -> None:
        """Only the first stage has a `store`."""
        self._info = info
        self._store = store
        self._input_batch = inputs
        self._described: dict[int, Ints] = {}  # for the rows with images

    def clear(self) -> None:
        if self._store:
            self._store.clear()
        self._described.clear()

    def apply(self, step: pb.Step) -> None:
        if self._store:
            self._store.apply(step)
        for row in step.released_rows:
            self._described.pop(row, None)
        if step.new_rows:
            rows = np.array([new.row for new in step.new_rows])
            shifts = np.array([self._describe(new) if new.images else 0 for new in step.new_rows])
            on_device, values = self._input_batch.upload(rows, shifts)
            self._input_batch.rope_shifts[on_device] = values

    def add_to(self, batch: ForwardBatch) -> ForwardBatch:
        if self._described.keys().isdisjoint(batch.prefilling.tolist()):
            return batch
        starts = self._input_batch.computed_tokens_host[batch.prefilling]
        chunks = zip(batch.prefilling.tolist(), starts, batch.chunk_counts, strict=True)
        parts, positions = [], []
        for row, start, count in chunks:
            of_row = self._described.get(row)
            parts.append(_of_text(count) if of_row is None else of_row[:, start : start + count])
            positions.append(np.arange(start, start + count))
            if parts[-1][_AHEAD, -1]:
                raise ValueError(f"row {row}'s chunk ends inside an image")
        described = np.concatenate(parts, 1)
        ahead = described[_AHEAD]
        last_seen = np.concatenate(positions) + ahead if ahead.any() else None
        return replace(batch, images=ImageBatch(described[:_AHEAD], last_seen))

    def _describe(self, new: pb.NewRow) -> int:
        """Returns the row's RoPE shift: a grid takes up as many positions as its longer side."""
        token_ids, shift = np.array(new.token_ids), 0
        described = self._described[new.row] = _of_text(len(token_ids))
        offsets = described[_TIME:_AHEAD]
        for span in new.images:
            is_image = token_ids[span.start : span.end] == self._info.image_token_id
            image_tokens = span.start + is_image.nonzero()[0]
            if self._store and span.end > new.cached_tokens:
                described[_SLOT, image_tokens] = self._store.slots[span.name]
            if self._info.attends_both_ways:
                described[_AHEAD, image_tokens] = image_tokens[-1] - image_tokens
            if span.columns:
                indices = np.arange(len(image_tokens))
                grid = np.stack([0 * indices, *np.divmod(indices, span.columns)])
                offsets[:, image_tokens] = shift + grid - indices
                shift += int(grid.max()) + 1 - len(image_tokens)
                offsets[:, span.end :] = shift
        offsets -= shift
        return shift


def _of_text(count: int) -> Ints:
    described = np.zeros((_AHEAD + 1, count), np.int64)
    described[_SLOT] = NO_FEATURE
    return described
