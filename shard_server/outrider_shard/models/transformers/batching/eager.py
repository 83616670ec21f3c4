"""Gives our attention to older models, which multiply queries, keys and values themselves.

Such a layer has two batched matrix products, with a softmax between them. One run measures what
it does to the scores: a scale, a mask and perhaps ALiBi. From then on the first product and all
that is done to it are skipped, and the second is our attention function.
"""

from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from outrider_shard.errors import UnsupportedError
from outrider_shard.models.transformers.hooks import Mask, current_attention, forward_hidden

_PRODUCTS = ("matmul", "bmm", "baddbmm")
_RUN_ON_SCORES = ("__get__", "size", "dim")  # the first reads `shape`, `dtype` and `device`
_MASKED_BELOW = -5e3  # the oldest models add -1e4
_TOKENS = 8


class _Scoring(NamedTuple):
    """What a layer does between its two products."""

    scale: float
    window: int | None
    alibi_slopes: Tensor | None  # [heads]

    def allows(self, batch: Any, head: Any, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (query - key < self.window) if self.window else key <= query


class _Products(TorchFunctionMode):
    """Active within one attention layer, where it sees every call of a torch function."""

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func.__name__ in _PRODUCTS:
            left, right = [one for one in (*args, *kwargs.values()) if torch.is_tensor(one)][-2:]
            if left.ndim > 2 and right.ndim > 2:
                return self.product(left, right, args[0] if "add" in func.__name__ else 0, kwargs)
        return self.other(func, args, kwargs)

    def product(self, left: Tensor, right: Tensor, added: Any, factors: dict[str, Any]) -> Tensor:
        raise NotImplementedError

    def other(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return func(*args, **kwargs)

    def enter_with(self, layer: nn.Module, hooks: ExitStack) -> None:
        def enter(*_: Any) -> None:
            self.__enter__()  # type: ignore[no-untyped-call]

        def leave(*_: Any) -> None:
            self.__exit__(None, None, None)  # type: ignore[no-untyped-call]

        hooks.enter_context(layer.register_forward_pre_hook(enter))
        hooks.enter_context(layer.register_forward_hook(leave, always_call=True))


class _Measuring(_Products):
    """Puts `score` in place of each product of a query and a key, to see what the softmax gets."""

    def __init__(self, score: float, tokens: int) -> None:
        super().__init__()
        self._score, self._tokens = score, tokens
        self.steps: list[str] = []
        self.scores = self._weights = torch.empty(0)

    def product(self, left: Tensor, right: Tensor, added: Any, factors: dict[str, Any]) -> Tensor:
        if self.steps == ["scores", "softmax"]:
            is_softmax = left.flatten().equal(self._weights.flatten().to(left.dtype))
            self.steps.append("values" if is_softmax else "other")
            return left.to(right.dtype) @ right
        is_square = left.shape[-2] == right.shape[-1] == self._tokens
        self.steps.append("scores" if is_square else "other")
        scores = torch.full((*left.shape[:-1], right.shape[-1]), self._score, device=left.device)
        total: Tensor = scores * factors.get("alpha", 1) + added * factors.get("beta", 1)
        return total

    def other(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        result = func(*args, **kwargs)
        if func.__name__ == "softmax":
            self.steps.append("softmax")
            self.scores, self._weights = args[0].flatten(0, -3).float(), result
        return result


class _Redirecting(_Products):
    """Hands a layer's queries, keys and values to the current attention function."""

    def __init__(self, scoring: _Scoring) -> None:
        super().__init__()
        self._scoring = scoring
        self._query_and_key: tuple[Tensor, ...] = ()
        self._scores: Tensor | None = None  # a stand-in, which has their shape and no memory

    def product(self, left: Tensor, right: Tensor, added: Any, factors: dict[str, Any]) -> Tensor:
        if left is not self._scores:
            self._query_and_key = left, right.mT
            self._scores = left.new_empty(()).expand(*left.shape[:-1], right.shape[-1])
            return self._scores
        query, key, value = (one.flatten(0, -3)[None] for one in (*self._query_and_key, right))
        self._query_and_key, self._scores = (), None
        scale, _, slopes = self._scoring
        options = {"is_causal": True, "scaling": scale, "alibi_slopes": slopes}
        attended = current_attention()(query, key, value, Mask(self._scoring.allows), options)
        return attended.transpose(1, 2).contiguous().view(*left.shape[:-1], -1)

    def other(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        takes_scores = self._scores is not None and any(one is self._scores for one in args)
        if not takes_scores or func.__name__ in _RUN_ON_SCORES:
            return func(*args, **kwargs)
        if func.__name__ in ("view", "reshape"):
            self._scores = func(*args, **kwargs)
        return self._scores


def redirect_eager_attention(model: Any, positions: int, undo: ExitStack) -> None:
    """Raises `UnsupportedError` unless every attention layer has the form described above."""
    config = model.config.get_text_config()
    windows = [n for name, n in vars(config).items() if "window" in name and isinstance(n, int)]
    tokens = min(max([0, *windows]) + _TOKENS, positions)
    ids = torch.full((tokens,), 10, device=model.device)
    forward_hidden(model, ids[:_TOKENS], None)  # BigBird exchanges its layers in its first run
    layers = [one for one in model.modules() if _is_innermost_attention(one)]
    runs = [_measure(layers, score, model, ids) for score in (0.0, 4.0, -64.0)]
    used = [(layer, modes) for layer, *modes in zip(layers, *runs, strict=True) if modes[0].steps]
    if not used:
        raise UnsupportedError("it has no softmax attention")
    for layer, modes in used:
        if modes[0].steps != ["scores", "softmax", "values"]:
            raise UnsupportedError("it computes attention in a way of its own")
        _Redirecting(_scoring(*(mode.scores for mode in modes))).enter_with(layer, undo)
    undo.enter_context(model.register_forward_pre_hook(_spell_out_defaults, with_kwargs=True))


def _spell_out_defaults(model: Any, args: Any, inputs: dict[str, Any]) -> None:
    """Without these, XLM takes a padding token for the batch's end, and BigBird cuts it short."""
    inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
    if getattr(model.config, "type_vocab_size", None):
        inputs["token_type_ids"] = torch.zeros_like(inputs["input_ids"])


def _is_innermost_attention(module: nn.Module) -> bool:
    own, *inner = (type(one).__name__.endswith("Attention") for one in module.modules())
    return own and not any(inner)


def _measure(layers: list[nn.Module], score: float, model: Any, ids: Tensor) -> list[_Measuring]:
    modes = [_Measuring(score, len(ids)) for _ in layers]
    with ExitStack() as hooks:
        for layer, mode in zip(layers, modes, strict=True):
            mode.enter_with(layer, hooks)
        forward_hidden(model, ids, None)
    return modes


def _scoring(of_zero: Tensor, of_four: Tensor, of_minus_64: Tensor) -> _Scoring:
    """From the softmax's input, [heads, queries, keys], for three values of the product."""
    indices = torch.arange(of_zero.shape[-1], device=of_zero.device)
    allowed = of_zero > _MASKED_BELOW
    seen = int(allowed[0, -1].sum())
    bias = of_zero - of_zero.diagonal(dim1=1, dim2=2)[..., None]
    slopes = -bias[:, 1, 0]
    nearest = int(of_zero[0].diagonal().abs().argmin())  # where the bias rounds the least
    scale = (of_minus_64 - of_zero)[0, nearest, nearest].item() / -64
    window = seen if seen < len(indices) else None
    scoring = _Scoring(scale, window, slopes if slopes.any() else None)
    if not (allowed == scoring.allows(0, 0, indices[:, None], indices)).all():
        raise UnsupportedError("its attention mask is neither causal nor a sliding window")
    alibi = slopes[:, None, None] * (indices - indices[:, None])
    is_scaled = torch.allclose((of_four - of_zero)[allowed], of_zero.new_tensor(4 * scale), 1e-3)
    # The model may have rounded its bias to 16 bits.
    is_alibi = ((bias - alibi).abs() <= 0.1 * slopes.abs()[:, None, None])[allowed].all()
    if not (is_scaled and is_alibi):
        raise UnsupportedError("it does more to its attention scores than scale them and add ALiBi")
    return scoring
