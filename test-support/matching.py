"""What it means for an output to match transformers."""

import torch
from transformers import AutoModelForCausalLM

from driving import Output

NEAR_TIE = 1e-4


class Reference:
    def __init__(self, folder, dtype=torch.float32, device="cpu"):
        self._model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).to(device)

    @torch.no_grad()
    def logits(self, output):
        """At each of the output's positions, given the output's own tokens before it."""
        ids = torch.tensor([output.prompt + output.token_ids[:-1]], device=self._model.device)
        return self._model(ids, logits_to_keep=len(output.token_ids)).logits[0].float().cpu()

    def prompt_logprobs(self, prompt):
        """[tokens - 1, vocabulary]: the distribution of each token after the first."""
        return self.logits(Output(prompt[:1], prompt[1:])).log_softmax(-1)

    def logprobs(self, output):
        return _chosen(self.logits(output).log_softmax(-1), output)


def assert_greedy_match(reference, outputs):
    """In float32, every token is the reference's best, or within a near tie of it."""
    assert outputs
    for output in outputs:
        logits = reference.logits(output)
        assert (logits.max(-1).values - _chosen(logits, output)).max() < NEAR_TIE
        expected = _chosen(logits.log_softmax(-1), output)
        assert (torch.tensor(output.logprobs) - expected).abs().max() < 1e-3


def assert_half_precision_match(folder, outputs, dtype, device):
    """Logprobs stray from float32's at most twice as far as transformers' own in `dtype` do."""
    exact, rounded = Reference(folder, device=device), Reference(folder, dtype, device)
    expected = torch.cat([exact.logprobs(output) for output in outputs])
    theirs = (torch.cat([rounded.logprobs(output) for output in outputs]) - expected).abs()
    ours = (torch.tensor([p for output in outputs for p in output.logprobs]) - expected).abs()
    print(
        f"logprob error, mean and max: ours {ours.mean():.4f} {ours.max():.4f}, "
        f"transformers {theirs.mean():.4f} {theirs.max():.4f}"
    )
    assert ours.mean() <= 2 * theirs.mean()
    assert ours.max() <= 2 * theirs.max()


def _chosen(scores, output):
    return scores.gather(1, torch.tensor(output.token_ids)[:, None])[:, 0]
