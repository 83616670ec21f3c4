"""Builds a transformers model whose linear layers and experts are ours.

transformers loads all else as usual. For each of our matrices it gets a placeholder that takes no
memory, so no rank holds more than its own slices, and those stay quantized.
"""

import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from outrider_kernels.moe.reference import activate
from outrider_kernels.ops import Activation
from outrider_shard.errors import TooManyShardsError, UnsupportedError
from outrider_shard.layers.module import BuildContext
from outrider_shard.models.transformers.layers import ParallelExperts, ParallelLinear, PassAdapters
from outrider_shard.models.transformers.sharding import planned_sharding
from outrider_shard.models.transformers.stored_names import StoredNames, keys_outside
from outrider_shard.weights.readers import Checkpoint, RandomWeights, Weights

_ROUTER = re.compile(r"\.(gate|router|shared_expert_gate)(\.|$)")
_ACTIVATIONS = (Activation("silu"), Activation("gelu_tanh"))


class _Replacement(NamedTuple):
    name: str
    module: nn.Module
    load: Callable[[Weights], None]
    keys: dict[str, str]  # for each parameter, the key under which transformers gets a placeholder


def build_with_our_layers(
    meta_model: Any,
    checkpoint: Checkpoint | None,
    build: BuildContext,
    adapters: PassAdapters,
    from_tensors: Callable[[dict[str, Tensor]], Any],
) -> Any:
    """`from_tensors` has transformers load a model like `meta_model`, on the host.

    A layer that ours is not known to equal stays transformers' own. Raises `UnsupportedError` if
    such a one is quantized, and `TooManyShardsError` if the ranks should have split it.
    """
    stored = StoredNames(meta_model, checkpoint)
    replacements = list(_replacements(meta_model, stored, build, adapters))
    keys = {name: key for one in replacements for name, key in one.keys.items()}
    _check_the_rest(meta_model, stored, set(keys), build)

    # NaN, so that whatever is computed from one fails the probes.
    placeholders = {
        name: torch.full((), torch.nan, dtype=build.dtype).expand(weight.shape)
        for name, weight in meta_model.named_parameters(remove_duplicate=False)
        if name in keys
    }
    tensors = {keys[name]: placeholder for name, placeholder in placeholders.items()}
    if checkpoint:
        taken = (one.key for name in keys for one in stored.tensors[name])
        tensors |= {key: checkpoint.peek(key) for key in keys_outside(checkpoint.names(), taken)}
    model = from_tensors(tensors)
    names = {placeholder.data_ptr(): name for name, placeholder in placeholders.items()}
    for name, weight in model.named_parameters(remove_duplicate=False):
        if names.get(weight.data_ptr()) != (name if name in keys else None):
            raise UnsupportedError(f"transformers changes or shares {name} as it loads it")

    weights = checkpoint or RandomWeights(build.device, build.dtype)
    for one in replacements:
        one.load(weights)
        model.set_submodule(one.name, one.module)
    return model.to(build.device).eval()


def _replacements(
    model: Any, stored: StoredNames, build: BuildContext, adapters: PassAdapters
) -> Iterator[_Replacement]:
    in_float32 = [*(model._keep_in_fp32_modules_strict or ())] * (build.dtype != torch.float32)
    in_float32 += [*(model._keep_in_fp32_modules or ())] * (build.dtype == torch.float16)
    for name, module in model.named_modules():
        if any(re.search(part.replace("*", ".*"), f"{name}.weight") for part in in_float32):
            continue
        if type(module) is nn.Linear:
            found = _linear(model, module, stored, build.at(name), adapters)
        else:
            found = _experts(module, stored, build.at(name))
        if found:
            yield found


def _linear(
    model: Any, linear: nn.Linear, stored: StoredNames, build: BuildContext, adapters: PassAdapters
) -> _Replacement | None:
    name, tied = build.prefix, model.all_tied_weights_keys
    weight = stored.renamed(f"{name}.weight")
    if weight is None or not weight.key.endswith(".weight"):
        return None
    stored_name = weight.key.removesuffix(".weight")
    keys = {f"{name}.{part}": f"{stored_name}.{part}" for part, _ in linear.named_parameters()}
    if any((one := stored.renamed(part)) is None or one.key != key for part, key in keys.items()):
        return None
    # A tied head shares the embedding's memory. Routers are small, and often read directly.
    is_head, is_router = linear is model.get_output_embeddings(), bool(_ROUTER.search(name))
    is_tied = not keys.keys().isdisjoint([*tied, *tied.values()])
    if (is_tied or is_router) and not weight.is_quantized:
        return None
    sharding = None
    if build.ranks.tp_size > 1 and min(linear.weight.shape) >= build.ranks.tp_size:
        sharding = "outputs" if is_head else planned_sharding(model, name)
    module = ParallelLinear(build, linear, sharding, adapters, is_head=is_head)
    load = partial(module.load_weights, stored_name=stored_name, exact=is_head or is_router)
    return _Replacement(name, module, load, keys)


def _experts(experts: Any, stored: StoredNames, build: BuildContext) -> _Replacement | None:
    """Of those on transformers' experts interface, the gated ones without biases or norms."""
    if getattr(experts, "is_transposed", True) or not getattr(experts, "is_concatenated", True):
        return None
    if experts.state_dict().keys() != {"gate_up_proj", "down_proj"}:
        return None
    names = [build.name("gate_up_proj"), build.name("down_proj")]
    gate_up = stored.of_experts(names[0], is_gated=True)
    down, activation = stored.of_experts(names[1], is_gated=False), _activation(experts)
    if not (gate_up and down and activation) or getattr(experts, "has_post_expert_norm", False):
        return None
    module = ParallelExperts(build, experts.down_proj.shape, activation)
    keys = {name: one.key if (one := stored.renamed(name)) else name for name in names}
    load = partial(module.load_weights, gate_up=gate_up, down=down[0])
    return _Replacement(build.prefix, module, load, keys)


def _activation(experts: Any) -> Activation | None:
    """Ours that agrees with the interface's, also on numbers so large that a model may clamp."""
    width = experts.down_proj.shape[2]
    sizes = torch.tensor([-3e4, -9, -2.5, -0.7, 0.3, 1.9, 11, 3e4])
    wide = torch.cartesian_prod(sizes, sizes).repeat_interleave(width, 1)  # gates, then values
    theirs = experts._apply_gate(wide.clone())
    for ours in _ACTIVATIONS:
        if torch.allclose(activate(wide, ours), theirs, rtol=1e-4, atol=1e-5):
            return ours
    return None


def _check_the_rest(model: Any, stored: StoredNames, ours: set[str], build: BuildContext) -> None:
    for name, tensors in stored.tensors.items():
        if name not in ours and any(one.is_quantized for one in tensors):
            raise UnsupportedError(f"{name} is quantized, and we have no layer to take its place")
    for name, weight in model.named_parameters():
        is_stack = weight.ndim == 3 and "expert" in name
        is_planned = weight.ndim == 2 and planned_sharding(model, name.removesuffix(".weight"))
        is_small = min(weight.shape, default=0) < build.ranks.tp_size or _ROUTER.search(name)
        is_head = weight is getattr(model.get_output_embeddings(), "weight", None)
        is_whole = name not in ours and build.ranks.tp_size > 1
        if is_whole and (is_stack or is_planned) and not (is_small or is_head):
            raise TooManyShardsError(f"we have no layer that could split {name} among shards", 1)
