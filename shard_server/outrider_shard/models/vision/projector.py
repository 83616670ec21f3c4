"""From a tower's patches to features of the decoder's width."""

from torch import Tensor

from outrider_kernels.ops import RMSNormWeights
from outrider_shard.models.vision.parts import TowerLoader, activate, multiply


class Projector:
    def __init__(self, loader: TowerLoader, output_width: int) -> None:
        spec, own = loader.spec, loader.spec.projector
        self._spec = spec
        self._ops = loader.ops
        self.line_end = loader.read(own.line_end, output_width) if own.line_end else None
        self._pooling_norm = None
        if own.pooling_norm:  # Gemma's, with its gains less one and its matrix transposed
            gains = loader.read(f"{own.pooling_norm}.weight", spec.width) + 1
            self._pooling_norm = RMSNormWeights(gains, spec.norm_eps)
            weight = loader.read(own.products[0], spec.width, output_width).T
            self._products = [loader.product(weight, None)]
            return
        joined = spec.width * spec.token_patches**2 * len(spec.outputs_after)
        widths = [joined, *filter(None, [own.middle_width]), output_width]
        self._products = [
            loader.load_product(name, widths[place + 1], widths[place], bias=own.has_bias)
            for place, name in enumerate(own.products)
        ]

    def __call__(self, patches: Tensor) -> Tensor:
        by_token = patches.unflatten(0, (-1, self._spec.token_patches**2))
        if self._pooling_norm is None:
            x = by_token.flatten(1).contiguous()
        else:
            x = self._ops.rms_norm(by_token.mean(1), self._pooling_norm)
        for product in self._products[:-1]:
            x = activate(multiply(product, x), self._spec.projector.activation, self._ops)
        return multiply(self._products[-1], x)
