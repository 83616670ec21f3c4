"""Adapters that peft writes, and their weights merged into the base."""

import torch
from transformers import AutoConfig

from matching import model_class
from packers import import_bitsandbytes

# Settings for peft: different ranks, scales and modules.
KINDS = {
    "all": {"r": 8, "lora_alpha": 12, "target_modules": "all-linear"},
    "attention": {"r": 3, "lora_alpha": 2, "target_modules": ["q_proj", "v_proj"]},
    "patterns": {
        "r": 4,
        "lora_alpha": 2,
        "use_rslora": True,
        "target_modules": ["k_proj", "up_proj", "down_proj"],
        "rank_pattern": {"down_proj": 21},
        "alpha_pattern": {r"layers\.1\.mlp\.up_proj": 5},
    },
}


def save_adapter(base, folder, seed=0, merged=None, **settings):
    import_bitsandbytes()  # before peft does
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(seed)
    model = model_class(AutoConfig.from_pretrained(base)).from_pretrained(base, dtype=torch.float32)
    model = get_peft_model(model, LoraConfig(**settings))
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            weight.data.normal_(std=0.1)
    model.save_pretrained(folder)
    if merged:
        model.merge_and_unload().save_pretrained(merged)
    return folder
