from typing import NamedTuple

from torch import Tensor

from outrider_kernels.attention import RotatingAttention
from outrider_kernels.ops import HeadNorm
from outrider_shard.errors import StartupError
from outrider_shard.layers.context import Batch, Loader
from outrider_shard.layers.linear import Split, load_contracting, load_expanding
from outrider_shard.layers.norm import Normed
from outrider_shard.ranks import Ranks, part_of


class Heads(NamedTuple):
    query: range
    kv: range


def share_heads(query_heads: int, kv_heads: int, ranks: Ranks) -> Heads:
    """A rank's heads. Query heads stay with their KV head, so the shares may be uneven."""
    group = query_heads // kv_heads
    if ranks.size > query_heads:
        raise StartupError(f"{query_heads} attention heads cannot be split {ranks.size} ways")
    if ranks.size <= kv_heads:
        kv = ranks.share(kv_heads)
        return Heads(range(kv.start * group, kv.stop * group), kv)
    # Several ranks each keep a copy of one KV head, and split its query heads.
    holders = [part_of(ranks.size, head, kv_heads) for head in range(kv_heads)]
    head = next(head for head in range(kv_heads) if ranks.rank in holders[head])
    query = part_of(group, holders[head].index(ranks.rank), len(holders[head]))
    first = head * group
    return Heads(range(first + query.start, first + query.stop), range(head, head + 1))


class SelfAttention:
    def __init__(self, loader: Loader) -> None:
        spec, names, dim = loader.spec, loader.spec.names, loader.spec.head_dim
        self.heads = share_heads(spec.query_heads, spec.kv_heads, loader.ranks)
        query, kv = (
            Split(count * dim, range(mine.start * dim, mine.stop * dim))
            for count, mine in zip((spec.query_heads, spec.kv_heads), self.heads, strict=True)
        )
        self._qkv = load_expanding(loader, names.qkv, [query, kv, kv], bias=spec.qkv_bias)
        self.output = load_contracting(
            loader, names.attention_output, query, bias=spec.attention_output_bias
        )
        self._head_norm = None
        if names.head_norms is not None:
            of_query, of_key = (loader.read(f"{name}.weight", (dim,)) for name in names.head_norms)
            self._head_norm = HeadNorm(of_query, of_key, spec.norm_eps)
        self._head_dim = dim
        self._ops = loader.ops

    def cache_shape(self, pages: int, page_tokens: int) -> tuple[int, ...]:
        """This layer keeps the keys and values of every token."""
        return self._ops.cache_shape(pages, page_tokens, len(self.heads.kv), self._head_dim)

    def __call__(
        self, normed: Normed, cos_sin: Tensor | None, batch: Batch, cache: Tensor
    ) -> Tensor:
        """The attended values, for `output`."""
        qkv = self._qkv(normed).view(len(normed.x), -1, self._head_dim)
        attended = qkv.new_empty(len(qkv), len(self.heads.query), self._head_dim)
        match batch.attentions:
            case [(_, RotatingAttention() as attention)]:
                attention.rotate_and_run(qkv, cos_sin, self._head_norm, cache, attended)
            case attentions:
                slots = batch.tokens.slots
                queries = self._ops.rotate_and_cache(qkv, cache, slots, cos_sin, self._head_norm)
                for span, planned in attentions:
                    planned.run(queries[span], cache, attended[span])
        return attended.flatten(1)
