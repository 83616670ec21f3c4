"""What it means for an output to match transformers."""

import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSeq2SeqLM,
    AutoModelForSpeechSeq2Seq,
)

from driving import Output

NEAR_TIE = 1e-4


def model_class(config):
    if config.model_type == "whisper":
        return AutoModelForSpeechSeq2Seq
    if config.is_encoder_decoder:
        return AutoModelForSeq2SeqLM
    return AutoModelForImageTextToText if hasattr(config, "vision_config") else AutoModelForCausalLM


class Reference:
    def __init__(self, folder, dtype=torch.float32, device="cpu", **options):
        config = AutoConfig.from_pretrained(folder, **options)
        if getattr(config, "attn_logit_softcapping", None):  # which its usual attention leaves out
            options["attn_implementation"] = "eager"
        self._model = model_class(config).from_pretrained(folder, dtype=dtype, **options).to(device)
        self._rope = getattr(config, "rope_parameters", None) or {}

    @torch.no_grad()
    def logits(self, output):
        """At each of the output's positions, given the output's own tokens before it."""
        ids, count = output.prompt + output.token_ids[:-1], len(output.token_ids)
        if "input_features" in output.inputs:
            features = output.inputs["input_features"].to(self._model.device, self._model.dtype)
            logits = self._model(features, decoder_input_ids=self._tensor(ids)).logits
            return logits[0, -count:].float().cpu()
        if self._model.config.is_encoder_decoder:
            start = self._model.generation_config.decoder_start_token_id
            decoded = self._tensor([start, *output.token_ids[:-1]])
            return self._whole(output.prompt, decoder_input_ids=decoded)
        if self._rope.get("rope_type") == "dynamic":
            return self._token_by_token(output)
        logits = self._whole(ids, **self._image_inputs(output.inputs, len(ids)))
        if self._rope.get("rope_type") == "longrope":  # a token goes by the length before it
            short = self._whole(ids[: self._rope["original_max_position_embeddings"]])
            logits[: len(short)] = short
        return logits[-count:]

    def _image_inputs(self, inputs, length):
        def fitted(name, tensor):
            if name.endswith("token_type_ids"):
                tensor = torch.nn.functional.pad(tensor, (0, length - tensor.shape[1]))
            dtype = self._model.dtype if tensor.is_floating_point() else None
            return tensor.to(self._model.device, dtype)

        return {name: fitted(name, tensor) for name, tensor in inputs.items()}

    def _whole(self, ids, **inputs):
        return self._model(self._tensor(ids), **inputs).logits[0].float().cpu()

    def _token_by_token(self, output):
        self._whole([0])  # which makes it forget the longest sequence that it has seen
        found, cache = [], {}
        for ids in [output.prompt, *([token_id] for token_id in output.token_ids[:-1])]:
            result = self._model(self._tensor(ids), **cache)
            cache = {name: value for name, value in result.items() if name != "logits"}
            found.append(result.logits[0, -1])
        return torch.stack(found).float().cpu()

    def round_inputs(self, codes):
        """Of each matrix in the layers, with a scale for each token."""
        largest = torch.finfo(codes).max if codes.is_floating_point else 127

        def rounded(_, inputs):
            scales = inputs[0].float().abs().amax(-1, keepdim=True) / largest
            x = inputs[0] / scales
            return ((x if codes.is_floating_point else x.round()).to(codes).float() * scales).to(
                inputs[0]
            )

        for name, module in self._model.named_modules():
            if isinstance(module, torch.nn.Linear) and "layers." in name:
                module.register_forward_pre_hook(rounded)

    def _tensor(self, ids):
        return torch.tensor([ids], device=self._model.device)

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


def assert_half_precision_match(folder, outputs, dtype, device, rounds_inputs_to=None):
    """Logprobs stray from float32's at most twice as far as transformers' own in `dtype` do."""
    exact, rounded = Reference(folder, device=device), Reference(folder, dtype, device)
    if rounds_inputs_to:
        rounded.round_inputs(rounds_inputs_to)
    expected = torch.cat([exact.logprobs(output) for output in outputs])
    theirs = (torch.cat([rounded.logprobs(output) for output in outputs]) - expected).abs()
    ours = (torch.tensor([p for output in outputs for p in output.logprobs]) - expected).abs()
    print(
        f"logprob error, mean and max: ours {ours.mean():.4f} {ours.max():.4f}, "
        f"transformers {theirs.mean():.4f} {theirs.max():.4f}"
    )
    places = [(index, at) for index, one in enumerate(outputs) for at in range(len(one.logprobs))]
    worst = {places[at]: round(float(ours[at]), 3) for at in ours.argsort(descending=True)[:12]}
    assert ours.mean() <= 2 * theirs.mean(), f"the largest errors, by output and token: {worst}"
    assert ours.max() <= 2 * theirs.max(), f"the largest errors, by output and token: {worst}"


def _chosen(scores, output):
    return scores.gather(1, torch.tensor(output.token_ids)[:, None])[:, 0]
