"""The projections around the routed experts of a latent MoE, as in Nemotron 3 Super."""

from dataclasses import replace

from outrider_shard.distributed.parallel_state import ParallelState
from outrider_shard.layers.linear import ColumnParallelLinear, RowParallelLinear
from outrider_shard.layers.module import BuildContext, Module
from outrider_shard.weights.splits import Split


class LatentProjections(Module):
    """Whole on every rank. `fc2` is linear, so it may take a rank's part of the experts' sum."""

    def __init__(self, build: BuildContext, hidden_size: int, latent_size: int) -> None:
        build, latent = replace(build, ranks=ParallelState()), Split.whole(latent_size)
        name = "fc1_latent_proj"
        self.fc1 = ColumnParallelLinear(build, name, hidden_size, [(name, latent)])
        self.fc2 = RowParallelLinear(build, "fc2_latent_proj", latent, hidden_size)
