"""Media inputs by token: feature slots, M-RoPE positions and bidirectional attention spans."""

from dataclasses import replace

import numpy as np

from outrider_proto import generate_pb2 as pb
from outrider_shard.batch.input_batch import ForwardBatch, ImageBatch, InputBatch, Ints
from outrider_shard.batch.media_store import MediaStore
from outrider_shard.layers.model_input import NO_FEATURE

# The rows of a description: those of `ImageBatch.columns`, then how far ahead a token sees.
_SLOT, _TIME, _HEIGHT, _WIDTH, _AHEAD = range(5)


class MediaRows:
    """Keeps those inputs for each row with media, and adds them to forward batches."""

    def __init__(self, store: MediaStore | None, inputs: InputBatch) -> None:
        """Only the first stage has a `store`."""
        self._store = store
        self._input_batch = inputs
        self._described: dict[int, Ints] = {}  # for the rows with media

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
            shifts = np.array([self._describe(new) if new.media else 0 for new in step.new_rows])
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
        """Returns the row's RoPE shift: a grid takes up fewer positions than it has tokens."""
        token_ids, shift = np.array(new.token_ids), 0
        described = self._described[new.row] = _of_text(len(token_ids))
        offsets = described[_TIME:_AHEAD]
        for span in new.media:
            places = span.start + np.flatnonzero(token_ids[span.start : span.end] == span.token_id)
            if self._store and span.end > new.cached_tokens:
                described[_SLOT, places] = self._store.slots[span.name]
            if span.attends_both_ways:
                for run in np.split(places, np.flatnonzero(np.diff(places) > 1) + 1):
                    described[_AHEAD, run] = run[-1] - run
            if whole := span.bidirectional_tokens:
                described[_AHEAD, :whole] = np.arange(whole)[::-1]
            for grid in span.grids:
                positions = np.indices((len(grid.times), grid.rows, grid.columns)).reshape(3, -1)
                positions[0] = np.array(grid.times)[positions[0]]
                count = positions.shape[1]
                own, places = places[:count], places[count:]
                offsets[:, own] = shift + positions - np.arange(count)
                shift += (grid.length or int(positions.max()) + 1) - count
                offsets[:, own[-1] + 1 :] = shift
        offsets -= shift
        return shift


def _of_text(count: int) -> Ints:
    described = np.zeros((_AHEAD + 1, count), np.int64)
    described[_SLOT] = NO_FEATURE
    return described
