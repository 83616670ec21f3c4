"""Fake shards with a second cache group, or with a RoPE that changes."""

from fake_shard import FakeShard


class SideShard(FakeShard):
    """A side slot holds all the tokens up to its own. A wrong read spoils the row's logprobs."""

    def __init__(self, *shape):
        super().__init__(*shape)
        self._side = {}

    def _apply(self, step):
        super()._apply(step)
        for new in step.new_rows:
            row = self.rows[new.row]
            row.side_pages, row.is_spoilt, row.sent_tokens = {}, False, len(new.token_ids)
        for added in step.new_pages[1:]:
            for row, index, page in zip(added.rows, added.indices, added.pages, strict=True):
                self.rows[row].side_pages[index] = page

    def _write(self, work):
        super()._write(work)
        self._write_side([(r, range(r.computed, r.computed + count)) for r, count in work])

    def _slots_of(self, group, page):
        side = [(self._side, (page, at)) for at in range(self._page_tokens)] + [(self._side, page)]
        return side if group else super()._slots_of(group, page)

    def _expect(self, row, slot, content):
        row.is_spoilt |= self._side.get(slot) != content

    def sample(self, row):
        token_id, logprob = super().sample(row)
        return token_id, logprob - row.is_spoilt


class WindowShard(SideShard):
    def __init__(self, window, *shape):
        super().__init__(*shape)
        self._window = window

    def _write_side(self, work):
        def slot(row, at):
            return row.side_pages[at // self._page_tokens], at % self._page_tokens

        for row, positions in work:
            self._side |= {slot(row, at): row.tokens[: at + 1] for at in positions}
        for row, positions in work:
            for at in range(max(positions.start - self._window + 1, 0), positions.stop):
                self._expect(row, slot(row, at), row.tokens[: at + 1])


class StateShard(SideShard):
    def _write_side(self, work):
        """The rows run side by side, so none may touch a page that another writes."""
        writers = {}
        for row, positions in work:
            for at in positions:
                assert writers.setdefault(row.side_pages[at // self._page_tokens], row) is row
        for row, positions in work:
            for at in positions:
                if at:
                    page = row.side_pages[(at - 1) // self._page_tokens]
                    assert writers.get(page, row) is row
                    self._expect(row, page, row.tokens[:at])
                self._side[row.side_pages[at // self._page_tokens]] = row.tokens[: at + 1]


class RopeShard(SideShard):
    """Its side slots are the full ones, and hold the length that their angles go by."""

    def __init__(self, switch, *shape):
        super().__init__(*shape)
        self._switch = switch

    def _slots_of(self, group, page):
        return super()._slots_of(0, page) + super()._slots_of(1, page)

    def _angles(self, row, at, length):
        if self._switch.by_prompt:
            return max(row.prompt_tokens, at + 1, self._switch.tokens)
        return length > self._switch.tokens

    def _write_side(self, work):
        for row, positions in work:
            for at in positions:
                self._side[self._slot(row, at)] = self._angles(row, at, row.sent_tokens)

    def sample(self, row):
        for at in range(row.computed):
            self._expect(row, self._slot(row, at), self._angles(row, at, row.computed))
        return super().sample(row)
