"""A random draft head of every kind, on a dense model and on a hybrid."""

from mtp_heads import RandomAssistant, RandomMTP
from trained_heads import DFlash, Eagle3, Medusa


def with_mtp(name, source, folder):
    return RandomMTP(name).add_to(source, folder), {}


def with_trained(head_class):
    def make(name, source, folder):
        head_class(source).save(folder)
        return source, {"draft_model": str(folder)}

    return make


def with_assistant(name, source, folder):
    return source, {"draft_model": str(RandomAssistant(name).save(folder))}


# By kind and target: from the target's name, its checkpoint and a new folder, to the model's folder
# and its settings.
HEADS = {
    ("mtp", "tiny-glm4-moe"): with_mtp,
    ("mtp", "tiny-qwen3.5"): with_mtp,
    ("mtp", "tiny-deepseek-v3"): with_mtp,
    ("mtp", "tiny-nemotron-h"): with_mtp,
    ("assistant", "tiny-gemma4-small"): with_assistant,
    ("eagle3", "tiny-llama"): with_trained(Eagle3),
    ("eagle3", "tiny-qwen3.5"): with_trained(Eagle3),
    ("dflash", "tiny-gemma2"): with_trained(DFlash),
    ("dflash", "tiny-qwen3.5"): with_trained(DFlash),
    ("medusa", "tiny-llama"): with_trained(Medusa),
    ("medusa", "tiny-qwen3.5"): with_trained(Medusa),
}
