"""Fake shards with any number of cache groups, or with a RoPE that depends on the length."""

from fake_shard import FakeShard
from outrider_proto import generate_pb2 as pb


def _spans(work):
    return [(row, range(row.computed, row.computed + count)) for row, count in work]


class MultiGroupShard(FakeShard):
    """A slot of an extra group holds all tokens up to its own. A wrong read spoils the logprobs."""

    def __init__(self, *shape, extra_groups=()):
        super().__init__(*shape)
        self._groups = dict(enumerate(extra_groups, 1))
        self._stores = {group: {} for group in self._groups}

    def _apply(self, step):
        super()._apply(step)
        for new in step.new_rows:
            row = self.rows[new.row]
            row.tables = {group: {} for group in self._groups}
            row.is_spoilt, row.sent_tokens = False, len(new.token_ids)
        for (group, (_, count)), added in zip(
            self._groups.items(), step.new_pages[1:], strict=True
        ):
            assert count is not None or added == step.new_pages[0], "full groups have the same ids"
            for row, index, page in zip(added.rows, added.indices, added.pages, strict=True):
                assert page < (count or self._page_count)
                self.rows[row].tables[group][index] = page

    def _write(self, work):
        super()._write(work)
        for group, (spec, _) in self._groups.items():
            if spec.kind != pb.CacheGroup.KIND_STATE:
                self._write_kv(group, _spans(work), spec)

    def _commit(self, work):
        for group, (spec, _) in self._groups.items():
            if spec.kind == pb.CacheGroup.KIND_STATE:
                self._write_states(group, _spans(work))

    def _write_kv(self, group, spans, spec):
        def slot(row, at):
            return row.tables[group][at // self._page_tokens], at % self._page_tokens

        store, window = self._stores[group], spec.window_tokens or 2**32
        for row, positions in spans:
            store |= {slot(row, at): row.tokens[: at + 1] for at in positions}
        for row, positions in spans:
            behind = positions.start % window if spec.is_chunked else window - 1
            for at in range(max(positions.start - behind, 0), positions.stop):
                row.is_spoilt |= store.get(slot(row, at)) != row.tokens[: at + 1]

    def _write_states(self, group, spans):
        """The rows run in parallel, so none may touch a page that another writes."""
        store, writers = self._stores[group], {}
        for row, positions in spans:
            for at in positions:
                assert writers.setdefault(row.tables[group][at // self._page_tokens], row) is row
        for row, positions in spans:
            for at in positions:
                if at:
                    page = row.tables[group][(at - 1) // self._page_tokens]
                    assert writers.get(page, row) is row
                    row.is_spoilt |= store.get(page) != row.tokens[:at]
                store[row.tables[group][at // self._page_tokens]] = row.tokens[: at + 1]

    def _slots_of(self, group, page):
        if group == 0:
            return super()._slots_of(group, page)
        slots = [page, *((page, at) for at in range(self._page_tokens))]
        return [(self._stores[group], slot) for slot in slots]

    def sample(self, row):
        token_id, logprob = super().sample(row)
        return token_id, logprob - row.is_spoilt


class RopeShard(MultiGroupShard):
    """Each slot of the first group also holds the length that its angles go by."""

    def __init__(self, switch, *shape, **options):
        super().__init__(*shape, **options)
        self._switch = switch
        self._lengths = {}

    def _slots_of(self, group, page):
        lengths = [(self._lengths, (page, at)) for at in range(self._page_tokens) if group == 0]
        return super()._slots_of(group, page) + lengths

    def _angles(self, row, at, length):
        if self._switch.by_prompt:
            return max(row.prompt_tokens, at + 1, self._switch.tokens)
        return length > self._switch.tokens

    def _write(self, work):
        super()._write(work)
        for row, count in work:
            for at in range(row.computed, row.computed + count):
                self._lengths[self._slot(row, at)] = self._angles(row, at, row.sent_tokens)

    def sample(self, row):
        for at in range(row.computed):
            expected = self._angles(row, at, row.computed)
            row.is_spoilt |= self._lengths.get(self._slot(row, at)) != expected
        return super().sample(row)
