"""Keeps transformers' config classes from importing its modelling code."""

import sys
from importlib import import_module
from unittest.mock import patch

_GATEWAYS = ("transformers.models.auto.auto_factory", "transformers.utils.type_validators")
_imported_without_torch: list[str] = []


def import_config_code() -> None:
    """Call it in a process that takes only configs and RoPE from transformers.

    If torch seems to be there, these modules bring in generation, activations, torchvision and
    torch's compiler, which takes up to seven seconds. They, and the image and tokenizer helpers
    that they import, do without torch afterwards.
    """
    for name in ("transformers.configuration_utils", "transformers.modeling_rope_utils"):
        import_module(name)  # these do need it
    with (
        patch("transformers.utils.is_torch_available", return_value=False),
        patch("transformers.utils.import_utils.is_torch_available", return_value=False),
    ):
        for name in _GATEWAYS:
            import_module(name)
            _imported_without_torch.append(name)


def forget_config_code() -> None:
    """Undoes `import_config_code`: the next import of transformers starts afresh."""
    if _imported_without_torch:
        _imported_without_torch.clear()
        for name in [name for name in sys.modules if name.partition(".")[0] == "transformers"]:
            del sys.modules[name]
