"""Prompts with images: through the router's code for a `Driver`, and through transformers'."""

import asyncio
import sys
from importlib import import_module
from unittest.mock import patch

import transformers
from transformers import AutoConfig, AutoTokenizer, ImageProcessingMixin, ProcessorMixin

from outrider_proto import generate_pb2 as pb
from outrider_router.inputs.generate_request import GenerateRequest
from outrider_router.inputs.media.multimodal_prompt import MultimodalPrompt
from outrider_router.inputs.media.processor import MultimodalProcessor
from outrider_router.inputs.tokenizer import ModelTokenizer
from outrider_router.inputs.validation import validate
from outrider_router.shard_client.limits import Limits
from outrider_runtime.config import OutriderConfig
from pictures import markdown
from vision_models import QWEN3_VISION, VISION_MODELS

_PROCESSORS = {
    "gemma3": "Gemma3Processor",
    "gemma4": "Gemma4Processor",
    "gemma4_unified": "Gemma4Processor",
    "idefics3": "Idefics3Processor",
    "smolvlm": "Idefics3Processor",  # its own writes the same, and needs a library for videos
    "llava": "LlavaProcessor",
    "llava_next": "LlavaNextProcessor",
    "qwen2_vl": "Qwen2VLProcessor",
    "qwen2_5_vl": "Qwen2_5_VLProcessor",
    **{VISION_MODELS[name].config["model_type"]: "Qwen3VLProcessor" for name in QWEN3_VISION},
}


def _processor_class(family):
    if family != "pixtral":
        return getattr(transformers, _PROCESSORS[family])
    # It takes a function from the back end for torchvision, which the one for PIL has too.
    package = "transformers.models.pixtral"
    for_pil = import_module(f"{package}.image_processing_pil_pixtral")
    with patch.dict(sys.modules, {f"{package}.image_processing_pixtral": for_pil}):
        return import_module(f"{package}.processing_pixtral").PixtralProcessor


class Processor:
    """transformers' own, put together without torchvision."""

    def __init__(self, folder):
        config, tokenizer = (
            AutoConfig.from_pretrained(folder),
            AutoTokenizer.from_pretrained(folder),
        )
        kind = ImageProcessingMixin.get_image_processor_dict(folder)[0]["image_processor_type"]
        sizes = {}
        if kind == "Gemma4UnifiedImageProcessor":
            # It needs torchvision. Its merged patches are the other's, at a token's size.
            kind, side = "Gemma4ImageProcessor", config.vision_config.model_patch_size
            sizes = {"patch_size": side, "pooling_kernel_size": 1}
        name = kind.removesuffix("ImageProcessor").lower()
        name = {"qwen2vl": "qwen2_vl", "llavanext": "llava_next"}.get(name, name)
        code = import_module(f"transformers.models.{name}.image_processing_pil_{name}")
        images = getattr(code, f"{kind}Pil").from_pretrained(folder, **sizes)
        tower, family, options = config.vision_config, config.model_type, {}
        self.placeholder = "<boi>" if family == "gemma3" else "<image>"
        if family == "gemma3":
            options = {"image_seq_length": config.mm_tokens_per_image}
        elif name == "gemma4":
            # It wants these even for one prompt without audio.
            tokenizer.pad_token = tokenizer.boa_token = tokenizer.eoa_token = tokenizer.eos_token
            options = {"feature_extractor": None, "video_processor": None}
        elif name == "pixtral":
            family, merge_size = name, getattr(config, "spatial_merge_size", 1)
            options = {"patch_size": tower.patch_size, "spatial_merge_size": merge_size}
            options["image_token"] = "<image>"
        elif family in ("idefics3", "smolvlm"):
            side = tower.image_size // tower.patch_size // config.scale_factor
            options = {"image_seq_len": side**2}
        elif family.startswith("llava"):
            options = {
                "patch_size": tower.patch_size,
                "vision_feature_select_strategy": config.vision_feature_select_strategy,
                "num_additional_image_tokens": int(name != "siglip"),
            }
        else:
            self.placeholder = "<boi><image><eoi>"
            options = {"video_processor": None}
        with patch.object(ProcessorMixin, "check_argument_for_proper_class"):
            self.own = _processor_class(family)(
                image_processor=images, tokenizer=tokenizer, **options
            )

    def __call__(self, text, images, **options):
        """The prompt's ids, and the model's other inputs."""
        inputs = dict(self.own(text=[text], images=images or None, return_tensors="pt", **options))
        del inputs["attention_mask"]
        return inputs.pop("input_ids")[0].tolist(), inputs

    def of_parts(self, parts):
        text = "".join(part if isinstance(part, str) else self.placeholder for part in parts)
        return self(text, [part for part in parts if not isinstance(part, str)])


class Asker:
    """Adds prompts of texts and pictures to a `Driver`."""

    def __init__(self, driver, folder, info, processor_class=Processor):
        self.driver = driver
        self._tokenizer = ModelTokenizer(folder)
        self._vision = MultimodalProcessor(info, folder, self._tokenizer, OutriderConfig())
        self.processor = processor_class(folder)
        driver.prepare_image = self._vision.prepare

    def add(self, parts, new_tokens, **options):
        """Having checked its tokens against transformers'."""
        choice = self.choice(parts)
        request = self.driver.add(choice.prompt_ids, new_tokens, media=choice.media, **options)
        prompt_ids, request.sink.inputs = self.processor.of_parts(parts)
        assert choice.prompt_ids.tolist() == prompt_ids
        return request

    def ask(self, *prompts, new_tokens=6):
        outputs = [self.add(parts, new_tokens).sink for parts in prompts]
        self.driver.finish_all()
        assert [len(output.token_ids) for output in outputs] == [new_tokens] * len(outputs)
        return outputs

    def choice(self, parts):
        async def here(work):
            return work()

        async def expand_media():
            async with self._vision.expand_media([markdown(*parts)], here) as (prompt,):
                return prompt

        prompt = asyncio.run(expand_media())
        assert isinstance(prompt, MultimodalPrompt) or all(isinstance(part, str) for part in parts)
        limits = Limits(1, 4000, 4096, 512, 4096, 1 << 20)
        request = GenerateRequest([], pb.Sampling())
        return validate(request, [prompt], self._tokenizer, limits).prompts[0]
