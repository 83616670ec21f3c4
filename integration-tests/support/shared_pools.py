"""Cache groups that share one memory, and a fake shard on which each destroys the others'."""

from functools import partial

from driving import FULL_GROUP, Driver
from histories import Rig
from multi_group_shard import MultiGroupShard
from outrider_proto import generate_pb2 as pb


def _is_full(group):
    return group.kind == group.KIND_FULL


class OverlaidShard(MultiGroupShard):
    """Writing a page destroys what other groups have in its run."""

    def __init__(self, shared, page_count, page_tokens, extra_groups):
        groups = [(group, count and 2**32) for group, count in extra_groups]  # ids are sparse
        super().__init__(2**32, page_tokens, extra_groups=groups)
        self._owners = [0, *(0 if _is_full(g) else i for i, (g, _) in enumerate(groups, 1))]
        self._pages = [
            [[run * one.stride + p for p in one.first_pages] for run in range(shared.run_count)]
            for one in shared.groups
        ]
        self._runs = [
            {page: run for run, pages in enumerate(runs) for page in pages} for runs in self._pages
        ]
        self._last_owners = {}  # by run
        self._copying = set()  # runs with a transfer that nothing has waited for

    def _claim(self, group, page):
        run, owner = self._runs[group][page], self._owners[group]
        if self._last_owners.get(run, owner) != owner:
            assert run not in self._copying
            for other in (g for g, one in enumerate(self._owners) if one != owner):
                for lost in self._pages[other][run]:
                    for store, slot in self._slots_of(other, lost):
                        store.pop(slot, None)
        self._last_owners[run] = owner

    def _transfer(self, group, page, host_page, to_host):
        if not to_host:
            self._claim(group, page)
        if host_page != "on the way":
            self._copying.add(self._runs[group][page])
        super()._transfer(group, page, host_page, to_host)

    def _apply(self, step):
        if step.epoch != self._epoch:
            self._copying.clear()
        loaded = 0
        for resize in step.resizes:
            for transfer in resize.transfers:
                loaded += 0 if transfer.to_host else len(transfer.pages)
                for page, host_page in zip(transfer.pages, transfer.host_pages, strict=True):
                    self._transfer(transfer.group, page, host_page, transfer.to_host)
            self._copying.clear()
            for moves in resize.moves:
                assert len({*moves.sources, *moves.targets}) == 2 * len(moves.sources)
                for source, target in zip(moves.sources, moves.targets, strict=True):
                    self._transfer(moves.group, source, "on the way", to_host=True)
                    self._transfer(moves.group, target, "on the way", to_host=False)
        for added in step.new_pages:
            assert len(set(zip(added.rows, added.indices, strict=True))) == len(added.rows)
        super()._apply(step)
        self._loads[-1] += loaded

    def _write(self, work):
        written = set()
        for row, count in work:
            for at in range(row.computed, row.computed + count):
                for group, table in {0: row.pages, **row.tables}.items():
                    self._claim(group, page := table[at // self._page_tokens])
                    written.add((self._runs[group][page], self._owners[group]))
        assert len(dict(written)) == len(written)
        super()._write(work)


def shared_options(runs, run_pages, groups, page_tokens, max_pages=2**30, image_tokens=0):
    """The page count and other options for a `Driver`.

    `groups` follow the first, each with its pages in a run. `runs` are beside the least they need.
    """
    shared = pb.SharedPool()
    for group, pages in [FULL_GROUP, *groups]:
        if _is_full(group):
            shared.groups.add(first_pages=range(run_pages), stride=run_pages, min_runs=1)
        else:
            least = -(-(group.window_tokens + image_tokens) // page_tokens) + 3
            shared.groups.add(
                first_pages=range(pages), stride=pages + 1, min_runs=-(-least // pages)
            )
            shared.run_count += shared.groups[-1].min_runs
    shared.run_count += runs
    extra_groups = [
        (group, pages and (layout.min_runs + runs - 1) * pages)
        for (group, pages), layout in zip(groups, shared.groups[1:], strict=True)
    ]
    options = {"extra_groups": extra_groups, "shared_pool": shared, "page_tokens": page_tokens}
    return min(runs * run_pages, max_pages), options


def shared_rig(runs, run_pages, groups, max_pages=2**30, **more):
    page_count, options = shared_options(runs, run_pages, groups, 2, max_pages)
    new_shard = partial(OverlaidShard, options["shared_pool"])
    return Rig(page_count, new_shard=new_shard, **options, **more)


def large_driver(runs, run_pages, groups, **more):
    """Its shard computes nothing."""

    def launch(step):
        left.update({row.row: len(row.token_ids) - row.cached_tokens for row in step.new_rows})
        for row, count in zip(step.prefill.rows, step.prefill.token_counts, strict=True):
            left[row] -= count
        counts = [int(left[row] == 0) for row in step.prefill.rows]
        counts += [1 + step.decode.extra_passes] * len(step.decode.rows)
        zeros = [0] * sum(counts)
        return lambda: pb.StepResult(token_counts=counts, token_ids=zeros, logprobs=zeros)

    left = {}
    page_count, options = shared_options(runs, run_pages, groups, 16)
    limits = {"max_rows": 256, "max_prefill_tokens": 2048, "max_row_tokens": 2**20}
    return Driver(launch, page_count, **options | limits | more)
