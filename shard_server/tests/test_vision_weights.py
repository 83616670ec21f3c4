"""A vision tower's parameters have names, and take new weights in place."""

import pytest
import torch

from outrider_kernels.ops import ops_for
from outrider_shard.layers.module import BuildContext
from outrider_shard.models.configs import read_config
from outrider_shard.models.vision.registry import TOWERS
from outrider_shard.weights.readers import Checkpoint, RandomWeights

CPU = torch.device("cpu")


def encode(tower):
    side = tower.info.tile_pixels or 3 * tower.info.token_pixels
    layers = tower(torch.linspace(-1, 1, 3 * side**2).view(1, 3, side, side))
    while True:
        try:
            next(layers)
        except StopIteration as end:
            return end.value


@pytest.mark.parametrize(
    "name", ["gemma3", "idefics3", "llava-next", "qwen2.5-vl", "gemma4-unified"]
)
def test_loading_again_overwrites_every_parameter_in_place(checkpoint, name):
    config, stored = read_config(checkpoint(name)), Checkpoint(checkpoint(name), CPU, torch.float32)
    tower_class = TOWERS[config.model_type]
    prefix = next(p for p in tower_class.prefixes if f"{p}.{tower_class.first_weight}" in stored)
    build = BuildContext(ops_for(CPU), torch.float32, CPU)
    fresh, reloaded = (tower_class(config, build, prefix) for _ in range(2))
    fresh.load_weights(stored)
    reloaded.load_weights(RandomWeights(CPU, torch.float32))
    before = {key: parameter.data for key, parameter in reloaded.named_parameters()}
    assert not encode(reloaded).equal(encode(fresh))

    reloaded.load_weights(stored)
    assert f"{prefix}.{tower_class.first_weight}" in before
    for key, parameter in reloaded.named_parameters():
        assert parameter.data is before[key] is not None
    assert encode(reloaded).equal(encode(fresh))
