"""LoRA adapters: from their files, through host memory, to the slots on the device."""
