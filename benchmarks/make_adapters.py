"""Writes random LoRA adapters for a model of Llama's layout. It needs only the model's config."""

import json
from pathlib import Path

import click
import torch
from safetensors.torch import save_file


@click.command(context_settings={"show_default": True})
@click.argument("model", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path))
@click.option("--count", type=click.IntRange(1), default=8)
@click.option("--rank", type=click.IntRange(1), default=16)
def main(model: Path, folder: Path, count: int, rank: int) -> None:
    """Adapt every matrix of MODEL's layers, and print the value for --lora-adapters."""
    config = json.loads((model / "config.json").read_bytes())
    hidden, intermediate = config["hidden_size"], config["intermediate_size"]
    dim = config.get("head_dim") or hidden // config["num_attention_heads"]
    queries, keys = dim * config["num_attention_heads"], dim * config["num_key_value_heads"]
    shapes = {
        "self_attn.q_proj": (queries, hidden),
        "self_attn.k_proj": (keys, hidden),
        "self_attn.v_proj": (keys, hidden),
        "self_attn.o_proj": (hidden, queries),
        "mlp.gate_proj": (intermediate, hidden),
        "mlp.up_proj": (intermediate, hidden),
        "mlp.down_proj": (hidden, intermediate),
    }
    torch.manual_seed(0)
    for index in range(count):
        tensors = {
            f"base_model.model.model.layers.{layer}.{name}.lora_{half}.weight": (
                torch.randn(shape).bfloat16() / 100
            )
            for layer in range(config["num_hidden_layers"])
            for name, (outputs, inputs) in shapes.items()
            for half, shape in (("A", (rank, inputs)), ("B", (outputs, rank)))
        }
        (adapter := folder / str(index)).mkdir(parents=True, exist_ok=True)
        save_file(tensors, adapter / "adapter_model.safetensors")
        (adapter / "adapter_config.json").write_text(json.dumps({"r": rank, "lora_alpha": rank}))
    click.echo(",".join(f"{index}={folder / str(index)}" for index in range(count)))


if __name__ == "__main__":
    main()
