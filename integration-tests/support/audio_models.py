"""Tiny models that take audio in a chat, and their references."""

import json
import wave
from copy import deepcopy
from io import BytesIO
from math import ceil
from unittest.mock import patch

import numpy as np
import torch
import transformers
from PIL.Image import Image
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn import functional
from transformers import AutoConfig, AutoModelForCausalLM, ProcessorMixin
from transformers.models.gemma4.image_processing_pil_gemma4 import Gemma4ImageProcessorPil
from transformers.models.whisper.modeling_whisper import WhisperEncoder

import tiny_tokenizers
from checkpoints import VOCAB_SIZE, randomize
from matching import Reference
from pictures import Clip
from tiny_configs import CONFIGS
from vision_models import IMAGE, VISION_MODELS

RATE, WINDOW = 16000, 32000  # the samples that the tiny Whisper encoders hear at once
_TOKENS = ["<|AUDIO|>", "<|audio_bos|>", "<|audio_eos|>", "[BEGIN_AUDIO]"]


def _tokenizer():
    tokenizer = tiny_tokenizers.with_image_tokens()
    tokenizer.add_special_tokens(_TOKENS)
    return tokenizer


AUDIO, _START, _END = map(_tokenizer().token_to_id, _TOKENS[:3])
_FRONT = {"num_mel_bins": 32, "max_source_positions": 100}
_WHISPER = _FRONT | {"d_model": 48, "encoder_layers": 2, "encoder_attention_heads": 3}
_WHISPER |= {"encoder_ffn_dim": 80}
_ULTRAVOX = {
    "model_type": "ultravox",
    "architectures": ["UltravoxModel"],
    "auto_map": {"AutoConfig": "ultravox_config.UltravoxConfig"},
    "text_config": CONFIGS["tiny-llama"],
    "audio_config": _WHISPER | {"model_type": "whisper"},
    "hidden_size": 80,
}
AUDIO_MODELS = {
    "qwen2-audio": {
        "model_type": "qwen2_audio",
        "text_config": CONFIGS["tiny-qwen2"],
        "audio_config": _WHISPER,
        "audio_token_index": AUDIO,
    },
    "voxtral": {
        "model_type": "voxtral",
        "text_config": CONFIGS["tiny-llama"] | {"head_dim": 32},
        "audio_config": _FRONT
        | {"hidden_size": 48, "intermediate_size": 192, "num_attention_heads": 3}
        | {"num_hidden_layers": 2},
        "audio_token_id": AUDIO,
    },
    "ultravox": _ULTRAVOX | {"projector_ln_mid": True},
    "ultravox-0.4": _ULTRAVOX,
    "gemma4": {
        "model_type": "gemma4",
        "text_config": CONFIGS["tiny-gemma4-small"],
        "audio_config": {"hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 3}
        | {"subsampling_conv_channels": [32, 8], "output_proj_dims": 40},
        "audio_token_id": AUDIO,
        "boa_token_id": _START,
        "eoa_token_index": _END,
    },
}
_GEMMA4_IMAGES = VISION_MODELS["gemma4-small"].settings
GEMMA4_VISION = {
    key: value
    for key, value in VISION_MODELS["gemma4-small"].config.items()
    if key != "text_config"
}


def sound(seconds, seed=0):
    """A WAV of gliding tones and noise. Its second half is far quieter."""
    random, time = np.random.default_rng(seed), np.arange(round(seconds * RATE)) / RATE
    tones = np.sin(2 * np.pi * random.uniform(100, 2000, (3, 1)) * time * (1 + time)).sum(0)
    loudness = np.where(time < seconds / 2, 5000, 20)
    with wave.open(file := BytesIO(), "wb") as wav:
        wav.setparams((1, 2, RATE, 0, "NONE", ""))
        wav.writeframes((loudness * (tones + random.normal(0, 0.02, len(time)))).astype("<i2"))
    return Clip("audio", file.getvalue())


def samples_of(clip):
    return np.frombuffer(clip.file, "<i2", offset=44).astype(np.float32) / 32768


def save_audio_model(name, folder, chat_template=tiny_tokenizers.TEMPLATE, **more):
    settings, generator = deepcopy(AUDIO_MODELS[name] | more), torch.Generator().manual_seed(0)
    ids = {"bos_token_id": tiny_tokenizers.BOS, "eos_token_id": tiny_tokenizers.EOS}
    settings["text_config"].update(ids, pad_token_id=0, vocab_size=VOCAB_SIZE)
    if settings["model_type"] == "ultravox":
        model = Ultravox(settings)
        randomize(model, model.config, generator)
        folder.mkdir()
        save_file(
            {k: v.clone() for k, v in model.state_dict().items()}, folder / "model.safetensors"
        )
        (folder / "config.json").write_text(json.dumps(settings))
    else:
        config = AutoConfig.for_model(**settings)
        model = _class_of(config)(config)
        randomize(model, config, generator)
        for key, limit in model.named_buffers():  # Gemma 4's clipped layers
            if key.endswith(("put_min", "put_max")):
                limit.fill_(-2.0 if key.endswith("min") else 2.5)
        model.get_output_embeddings().weight.data[[AUDIO, IMAGE]] = (
            0  # so that they are not sampled
        )
        model.save_pretrained(folder)
    processors = {"feature_extractor": {"feature_size": 32}}
    if "vision_config" in settings:
        processors["image_processor"] = _GEMMA4_IMAGES | {
            "image_processor_type": "Gemma4ImageProcessor"
        }
    (folder / "processor_config.json").write_text(json.dumps(processors))
    names = {"audio_token": _TOKENS[0], "boa_token": _TOKENS[1], "eoa_token": _TOKENS[2]}
    names |= {"image_token": "<image>", "boi_token": "<boi>", "eoi_token": "<eoi>"}
    settings = {"chat_template": chat_template, "pad_token": "<unk>", "extra_special_tokens": names}
    tiny_tokenizers.save(_tokenizer(), folder, **settings)
    return folder


def _class_of(config):
    return transformers.MODEL_FOR_MULTIMODAL_LM_MAPPING[type(config)]


def _whisper_features(**options):
    return transformers.WhisperFeatureExtractor(32, chunk_length=WINDOW // RATE, **options)


class Ultravox(nn.Module):
    """As Fixie describes it, from transformers' Whisper and Llama."""

    def __init__(self, settings):
        super().__init__()
        self.config = AutoConfig.for_model(**settings["text_config"])
        self.language_model = AutoModelForCausalLM.from_config(self.config)
        self.audio_tower = WhisperEncoder(AutoConfig.for_model(**settings["audio_config"]))
        stacked, width = 8 * self.audio_tower.config.d_model, settings["hidden_size"] // 2
        size, is_between = self.config.hidden_size, settings.get("projector_ln_mid")
        self.multi_modal_projector = nn.ModuleDict(
            {
                "ln_pre": nn.RMSNorm(stacked, 1e-6),
                "linear_1": nn.Linear(stacked, 2 * width, bias=False),
                "ln_mid": nn.RMSNorm(width, 1e-6) if is_between else nn.Identity(),
                "linear_2": nn.Linear(width, size, bias=False),
                "ln_post": nn.Identity() if is_between else nn.RMSNorm(size, 1e-6),
            }
        )

    @property
    def device(self):
        return self.language_model.device

    def features(self, samples):
        options = {"padding": "longest", "pad_to_multiple_of": 160, "truncation": False}
        found = _whisper_features()([samples], sampling_rate=RATE, return_tensors="pt", **options)
        tower, projector, parts = self.audio_tower, self.multi_modal_projector, []
        for index, frames in enumerate(found.input_features.split(WINDOW // 160, 2)):
            heard = ceil(frames.shape[2] / 2)
            if index:
                frames = functional.pad(frames, (0, WINDOW // 160 - frames.shape[2]))
            x = functional.gelu(tower.conv2(functional.gelu(tower.conv1(frames)))).mT
            x = x + tower.embed_positions.weight[: x.shape[1]]
            mask = torch.where(torch.arange(x.shape[1]) < heard, 0, -torch.inf)[None, None, None]
            for layer in tower.layers:
                x = layer(x, mask)
            x = functional.pad(tower.layer_norm(x)[0], (0, 0, 0, -x.shape[1] % 8))
            x = projector.ln_pre(x.view(-1, 8 * x.shape[1]))
            values, gates = projector.linear_1(x).chunk(2, 1)
            x = projector.ln_post(
                projector.linear_2(projector.ln_mid(values * functional.silu(gates)))
            )
            parts.append(x[: ceil(heard / 8)])
        return torch.cat(parts)

    def forward(self, ids, features=None, places=None):
        embedded = self.language_model.get_input_embeddings()(ids)
        if features is not None:
            embedded[0, places] = features
        return self.language_model(inputs_embeds=embedded)


class AudioReference(Reference):
    """The model and its processor."""

    def __init__(self, folder, dtype=torch.float32):
        settings = json.loads((folder / "config.json").read_text())
        self.family = settings["model_type"]
        self._tokenizer = transformers.TokenizersBackend.from_pretrained(folder)
        if self.family == "ultravox":
            self._model = Ultravox(settings).eval()
            self._model.load_state_dict(load_file(folder / "model.safetensors"))
        else:
            config = AutoConfig.from_pretrained(folder)
            self._model = _class_of(config).from_pretrained(folder, dtype=dtype)

    @torch.no_grad()
    def logits(self, output):
        ids = output.prompt + output.token_ids[:-1]
        inputs = output.inputs
        if self.family != "ultravox":
            inputs = self._image_inputs(inputs, len(ids))
        return self._whole(ids, **inputs)[-len(output.token_ids) :]

    @torch.no_grad()
    def of_parts(self, parts):
        """The prompt's ids, and the model's other inputs."""
        clips = [samples_of(part) for part in parts if isinstance(part, Clip)]
        if not clips:
            return self._tokenizer.encode("".join(parts)), {}
        return getattr(self, f"_{self.family}")(parts, clips)

    def _qwen2_audio(self, parts, clips):
        processor = transformers.Qwen2AudioProcessor(_whisper_features(), self._tokenizer)
        return self._processed(
            processor, _text(parts, "<|audio_bos|><|AUDIO|><|audio_eos|>"), clips
        )

    def _gemma4(self, parts, clips):
        extractor = transformers.Gemma4AudioFeatureExtractor(32)
        resizer = Gemma4ImageProcessorPil(**_GEMMA4_IMAGES)
        with patch.object(ProcessorMixin, "check_argument_for_proper_class"):
            processor = transformers.Gemma4Processor(extractor, resizer, self._tokenizer, None)
        images = [part for part in parts if isinstance(part, Image)]
        parts = ["<image>" if isinstance(part, Image) else part for part in parts]
        return self._processed(processor, _text(parts, "<|AUDIO|>"), clips, images=images or None)

    def _processed(self, processor, text, clips, **more):
        more |= {"audio": clips, "sampling_rate": RATE, "return_tensors": "pt"}
        inputs = dict(processor(text=[text], **more))
        mask = inputs.pop("attention_mask")
        assert mask.all()
        return inputs.pop("input_ids")[0].tolist(), inputs

    def _voxtral(self, parts, clips):
        """Its tokens come from mistral-common, so they are written out here."""
        processor = transformers.VoxtralProcessor(_whisper_features(), self._tokenizer)
        options = {"padding": True, "truncation": False, "pad_to_multiple_of": WINDOW}
        options |= {"sampling_rate": RATE, "return_tensors": "pt"}
        features = [processor._retrieve_input_features([one], 200, **options) for one in clips]
        text = _text(parts, "[BEGIN_AUDIO]{}").format(
            *("<|AUDIO|>" * 25 * len(f) for f in features)
        )
        return self._tokenizer.encode(text), {"input_features": torch.cat(features)}

    def _ultravox(self, parts, clips):
        features = [self._model.features(one) for one in clips]
        ids = self._tokenizer.encode(
            _text(parts, "{}").format(*("</s>" * len(f) for f in features))
        )
        places = [index for index, one in enumerate(ids) if one == tiny_tokenizers.EOS]
        return ids, {"features": torch.cat(features), "places": places}


def _text(parts, placeholder):
    return "".join(part if isinstance(part, str) else placeholder for part in parts)
