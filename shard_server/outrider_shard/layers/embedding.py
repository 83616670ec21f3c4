"""From token ids to hidden states, and back to logits. Ranks split the vocabulary."""

from torch import Tensor

from outrider_shard.layers.loading import Loader
from outrider_shard.layers.model_input import NO_FEATURE, InputTokens
from outrider_shard.layers.norm import load_norm
from outrider_shard.quantization.unpacked import alone

_WEIGHTS = ("weight", "qweight", "weight_packed")


class VocabParallelEmbedding:
    def __init__(self, loader: Loader) -> None:
        spec = loader.spec
        self.weight = loader.ops.pack(_read_embedding(loader))
        self._ops = loader.ops
        self._ids = loader.ranks.tp_range(spec.vocab_size)
        self._ranks = loader.ranks
        self._scale = spec.embedding_scale
        self._by_position = None
        if (name := spec.names.position_embedding) is not None:
            shape = (spec.max_positions, spec.hidden_size)
            self._by_position = loader.read(f"{name}.weight", shape)

    def __call__(self, tokens: InputTokens) -> Tensor:
        if self._ranks.tp_size == 1:
            x = self._ops.embed(tokens.ids, self.weight)
        else:
            local = tokens.ids - self._ids.start
            mine = local.clamp(0, len(self._ids) - 1)
            x = self._ranks.all_reduce(
                self._ops.embed(mine, self.weight) * (mine == local)[:, None]
            )
        x = _scaled(x, self._scale)
        if tokens.images is not None:
            features, slots, _ = tokens.images
            x = x.where(slots[:, None] == NO_FEATURE, features[slots])
        return x if self._by_position is None else x + self._by_position[tokens.positions]


class LMHead:
    """The final norm, and the logits."""

    def __init__(self, loader: Loader, embedding: VocabParallelEmbedding | None) -> None:
        """`embedding` is None if another stage has it."""
        spec = loader.spec
        self._norm = load_norm(loader, spec.names.final_norm)
        self._ops = loader.ops
        stored = None
        # As in transformers, a stored head that differs wins over the config's tying.
        if not spec.tied_head or any(loader.has(f"{spec.names.head}.{part}") for part in _WEIGHTS):
            shape = (spec.vocab_size, spec.hidden_size)
            part = (loader.ranks.tp_range(spec.vocab_size), range(spec.hidden_size))
            stored = alone(loader.matrices.read(spec.names.head, shape, *part, may_round=False))
        is_tied = stored is None or (
            spec.tied_head and isinstance(stored, Tensor) and stored.equal(_read_embedding(loader))
        )
        if is_tied and embedding:
            self._weight = embedding.weight
        else:
            self._weight = loader.ops.pack(_read_embedding(loader) if stored is None else stored)
        self._vocab_size = spec.vocab_size
        self._scale, self._cap = spec.logit_scale, spec.logit_softcap
        self._ranks = loader.ranks

    def __call__(self, x: Tensor) -> Tensor:
        logits = self._ops.logits(*self._norm(x), self._weight)
        return self._ranks.all_gather_columns(
            shaped(logits, self._scale, self._cap), self._vocab_size
        )


def shaped(logits: Tensor, scale: float, cap: float | None) -> Tensor:
    """In place."""
    return _scaled(logits, scale) if cap is None else logits.mul_(scale / cap).tanh_().mul_(cap)


def _scaled(x: Tensor, scale: float) -> Tensor:
    """In place, and free for the many models whose scale is 1."""
    return x if scale == 1 else x.mul_(scale)


def _read_embedding(loader: Loader) -> Tensor:
    shape = (loader.spec.vocab_size, loader.spec.hidden_size)
    return loader.read(
        f"{loader.spec.names.embedding}.weight", shape, loader.ranks.tp_range(shape[0])
    )
