"""What the optimizer sees of the head, and where it starts.

Minutes of training go much further if every layer's input is whitened, and if attention starts
out doing what it would otherwise have to discover. The whitening is linear, so it folds into the
weights, and the saved head is an ordinary one.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from speculation.eagle3.generate import Answer
from speculation.eagle3.head import HEAD_DIM, HEADS, INTERMEDIATE_SIZE

_COPYING_HEADS = 2
_TURNING_PAIRS = 20  # the dimensions of a head that RoPE turns within an answer's length
_QKV = [f"midlayer.self_attn.{name}_proj" for name in "qkv"]
_NORMS = ("input_layernorm", "hidden_norm", "post_attention_layernorm")


def _whitening(x: Tensor, damping: float) -> Tensor:
    """The matrix W for which `x @ W` has about unit variance in every direction."""
    scale = x.square().mean(0).rsqrt()
    variances, directions = torch.linalg.eigh((x * scale).T @ (x * scale) / len(x))
    whitening: Tensor = scale[:, None] * directions * (variances + damping).rsqrt()
    return whitening.flip(1)  # the main directions first


def _regress(x: Tensor, y: Tensor) -> Tensor:
    """The weight of the linear layer that best gives `y` from a whitened `x`."""
    weight: Tensor = torch.linalg.solve(x.T @ x / len(x) + 0.05 * torch.eye(x.shape[1]), x.T @ y)
    return weight.T / len(x)


def _orthogonal(outputs: int, inputs: int) -> Tensor:
    return nn.init.orthogonal_(torch.empty(outputs, inputs))


class Parameters:
    def __init__(self, embeddings: Tensor, vocabulary: Tensor, sample: Sequence[Answer]) -> None:
        """`embeddings` is also the target's LM head. `vocabulary` has its most frequent ids."""
        features = torch.cat([a["features"][a["prompt_tokens"] : -1] for a in sample]).float()
        tokens = torch.cat([a["tokens"][a["prompt_tokens"] : -2] for a in sample])
        next_final = torch.cat([a["final"][a["prompt_tokens"] + 1 :] for a in sample]).float()
        width = embeddings.shape[1]
        normed = functional.rms_norm(embeddings.float(), (width,))
        centered = embeddings.float() - embeddings[vocabulary].float().mean(0)
        self._feature_whitening = _whitening(features, 0.1).bfloat16()
        self._token_whitening = _whitening(normed[torch.cat([vocabulary, tokens[::4]])], 0.01)
        output_whitening = _whitening(centered[vocabulary], 0.01)
        self.target_lm_head = centered.bfloat16()
        self.output_embeddings = (centered @ output_whitening).bfloat16()

        # The hidden state starts as a linear guess at the target's next one, plus a code for the
        # slot's own token, i.
        features = features @ self._feature_whitening.float()
        token_inputs = normed[tokens] @ self._token_whitening
        guess = _regress(features, next_final @ output_whitening.inverse().T)
        scale = float((features @ guess.T).std())
        code = _orthogonal(HEAD_DIM, width)
        code_place = _orthogonal(width, HEAD_DIM)
        guess -= code_place @ code_place.T @ guess
        fc = guess / scale + 1.5 * code_place @ _regress(features, token_inputs @ code.T)

        # Most heads attend to their own slot, the only way for token i + 1 to reach the MLP.
        # The others find that token earlier in the text, and copy what came after it.
        own = (HEADS - _COPYING_HEADS) * HEAD_DIM
        still = (torch.arange(HEAD_DIM) % (HEAD_DIM // 2) >= _TURNING_PAIRS)[:, None]
        query = 0.9 * _orthogonal(HEADS * HEAD_DIM, 2 * width)
        key = query.clone()
        for first in range(own, HEADS * HEAD_DIM, HEAD_DIM):
            mix = still * _orthogonal(HEAD_DIM, HEAD_DIM)
            query[first : first + HEAD_DIM] = functional.pad(mix @ code, (0, width))
            key[first : first + HEAD_DIM] = functional.pad(1.5 * mix @ code_place.T, (width, 0))
        copied = _orthogonal(_COPYING_HEADS * HEAD_DIM, width)
        value = functional.pad(torch.cat([torch.eye(own, width), copied]), (0, width))
        as_output = _regress(
            normed[vocabulary] @ self._token_whitening, self.output_embeddings[vocabulary].float()
        )
        output = torch.cat([_orthogonal(width, own), 0.3 * as_output @ copied.T], 1)

        self._logit_scale = scale
        self.matrices = {
            "fc": fc,
            "midlayer.self_attn.o_proj": output,
            "midlayer.mlp.gate_proj": torch.randn(INTERMEDIATE_SIZE, width) * width**-0.5,
            "midlayer.mlp.up_proj": torch.randn(INTERMEDIATE_SIZE, width) * width**-0.5,
            "midlayer.mlp.down_proj": torch.zeros(width, INTERMEDIATE_SIZE),
            "readout": torch.eye(width),
        }
        for name, weight in zip(_QKV, (query, key, value), strict=True):
            # Muon's step is much cheaper for a head at a time.
            self.matrices |= {f"{name}.{i}": each for i, each in enumerate(weight.chunk(HEADS))}
        self.gains = {f"midlayer.{name}": torch.ones(width) for name in _NORMS}
        self.gains["norm"] = torch.ones(width)
        for group in (self.matrices, self.gains):
            group.update(
                {name: nn.Parameter(each.contiguous().clone()) for name, each in group.items()}
            )

    def weights(self) -> dict[str, Tensor]:
        """In bfloat16. The LM head is `output_embeddings @ readout.weight`."""
        weights = {name: each.bfloat16() for name, each in (self.matrices | self.gains).items()}
        weights["fc"] = weights["fc"] @ self._feature_whitening.T
        weights["readout"] = weights["readout"] * self._logit_scale
        for name in _QKV:
            token, hidden = torch.cat([weights.pop(f"{name}.{i}") for i in range(HEADS)]).chunk(
                2, 1
            )
            token = token @ self._token_whitening.T.bfloat16()
            weights[name] = torch.cat([token, hidden], 1)
        return {f"{name}.weight": each for name, each in weights.items()}
