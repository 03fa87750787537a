"""Tiny random checkpoints that see, written by transformers, and what its own processors make of a prompt."""

import asyncio
import base64
import copy
import io
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
import transformers
from PIL import Image
from transformers import CLIPImageProcessorPil, LlavaImageProcessorPil, Qwen2VLImageProcessorPil
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil
from transformers.models.smolvlm.image_processing_pil_smolvlm import SmolVLMImageProcessorPil

from banyan.media.settings import load_processor
from checkpoints import TINY, VOCAB_SIZE, randomize, write_tokenizer

TOKENS = ["<image>", "<video>", "<fake_token_around_image>", "<end_of_utterance>", "<|vision_start|>", "<|vision_end|>"]
IMAGE_ID, VIDEO_ID = VOCAB_SIZE, VOCAB_SIZE + 1
VISION_VOCAB_SIZE = VOCAB_SIZE + 8
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{% if part.type == 'text' %}{{ part.text }}{% else %}"
    "<|vision_start|><{{ part.type }}><|vision_end|>{% endif %}{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

TEXT = TINY | {"vocab_size": VISION_VOCAB_SIZE, "max_position_embeddings": 1024, "pad_token_id": 0}
VIT = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
VIT |= {"image_size": 16, "patch_size": 4}
TILED = {"text_config": TEXT | {"model_type": "llama"}, "vision_config": VIT, "scale_factor": 2, "pad_token_id": 0}
TILES = {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}}
CROPPED = {"size": {"shortest_edge": 16}, "crop_size": {"height": 16, "width": 16}}
MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}}
QWEN = {"text_config": TEXT | MROPE, "video_token_id": VIDEO_ID}
QWEN_VIT = {"depth": 2, "num_heads": 2, "patch_size": 4}
WINDOWED = {"hidden_size": 16, "intermediate_size": 24, "out_hidden_size": 64, "window_size": 16}
WINDOWED |= {"fullatt_block_indexes": [1], "tokens_per_second": 2}
PATCHES = {"patch_size": 4, "min_pixels": 64, "max_pixels": 1600}
# Sizes at which a Hopper GPU runs its CUDA kernels.
WIDE_TEXT = {"hidden_size": 128, "head_dim": 64, "num_attention_heads": 2, "num_key_value_heads": 1}
WIDE_TEXT |= {"rope_parameters": MROPE["rope_parameters"] | {"mrope_section": [8, 12, 12]}}
WIDE_QWEN = QWEN | {"text_config": TEXT | WIDE_TEXT, "vision_config": QWEN_VIT | WINDOWED | {"out_hidden_size": 128}}

VIT3 = QWEN_VIT | {"hidden_size": 16, "intermediate_size": 24, "out_hidden_size": 64, "num_position_embeddings": 16}
INTERLEAVED = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2], "mrope_interleaved": True}
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
QWEN3_VL_TEXT = TEXT | {"num_hidden_layers": 3, "rope_parameters": INTERLEAVED}
QWEN3_5_TEXT = TEXT | {
    "head_dim": 32,
    "rope_parameters": INTERLEAVED | {"partial_rotary_factor": 0.5, "mrope_section": [3, 3, 2]},
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 24,
}
PUBLISHED_QWEN3_PROCESSOR = {
    "image_processor_type": "Qwen2VLImageProcessorFast",
    "processor_class": "Qwen3VLProcessor",
    "size": {"longest_edge": 16777216, "shortest_edge": 65536},
    "patch_size": 16,
    "temporal_patch_size": 2,
    "merge_size": 2,
    "image_mean": [0.5, 0.5, 0.5],
    "image_std": [0.5, 0.5, 0.5],
}


def qwen3(model_type, text, **vision):
    settings = {"text_config": text, "vision_config": VIT3 | vision, "video_token_id": VIDEO_ID}
    return model_type, settings, Qwen2VLImageProcessorPil, PATCHES


# transformers' type and its settings, and the image processor and its settings.
FAMILIES = {
    "idefics3": ("idefics3", TILED, Idefics3ImageProcessorPil, TILES),
    "smolvlm": ("smolvlm", TILED, SmolVLMImageProcessorPil, TILES),
    "llava": (
        "llava",
        {"text_config": TEXT | {"model_type": "llama"}, "vision_config": VIT | {"model_type": "clip_vision_model"}},
        CLIPImageProcessorPil,
        CROPPED,
    ),
    "llava of siglip and qwen2": (
        "llava",
        {
            "text_config": TEXT | {"model_type": "qwen2", "tie_word_embeddings": True},
            "vision_config": VIT | {"model_type": "siglip_vision_model"},
            "vision_feature_select_strategy": "full",
            "vision_feature_layer": [-2, -1],
        },
        LlavaImageProcessorPil,
        CROPPED | {"do_pad": True},
    ),
    "qwen2-vl": (
        "qwen2_vl",
        QWEN | {"vision_config": QWEN_VIT | {"embed_dim": 16, "hidden_size": 64}},
        Qwen2VLImageProcessorPil,
        PATCHES,
    ),
    "qwen2.5-vl": ("qwen2_5_vl", QWEN | {"vision_config": QWEN_VIT | WINDOWED}, Qwen2VLImageProcessorPil, PATCHES),
    "qwen2.5-vl, wide": ("qwen2_5_vl", WIDE_QWEN, Qwen2VLImageProcessorPil, PATCHES),
    "qwen3-vl": qwen3("qwen3_vl", QWEN3_VL_TEXT, deepstack_visual_indexes=[0, 1]),
    "qwen3-vl-moe": qwen3("qwen3_vl_moe", QWEN3_VL_TEXT | EXPERTS, deepstack_visual_indexes=[0]),
    "qwen3.5": qwen3("qwen3_5", QWEN3_5_TEXT),
    "qwen3.5-moe": qwen3("qwen3_5_moe", QWEN3_5_TEXT | EXPERTS | {"shared_expert_intermediate_size": 48}),
}
RECURRENT = ["qwen3.5", "qwen3.5-moe"]  # which resume only where they have saved a state


def write_vision_checkpoint(folder, family, original_format=True, seed=0):
    model_type, settings, processor, processing = copy.deepcopy(FAMILIES[family])
    config = transformers.AutoConfig.for_model(model_type, image_token_id=IMAGE_ID, **settings)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    randomize(model, seed)
    for parameter in model.parameters():
        if parameter.ndim > 3:  # a convolution has more inputs than its last axis
            parameter.data *= (parameter.shape[-1] / parameter[0].numel()) ** 0.5
    model.save_pretrained(folder, save_original_format=original_format)
    processor(**processing).save_pretrained(folder)
    write_tokenizer(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, chat_template=TEMPLATE)
    tokenizer.add_tokens(TOKENS, special_tokens=True)
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    return Path(folder)


def noise(width, height, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def saved(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def encoded(image):
    return base64.b64encode(image if isinstance(image, bytes) else saved(image)).decode()


def data_url(image):
    return f"data:image/png;base64,{encoded(image)}"


def with_media(reader, token_ids, media, salt=""):
    """The prompt's ids and its multimodal items, as the real reader gives them."""
    allowance = reader.allowance()
    gathered = asyncio.run(reader.gather(token_ids, media, salt, allowance))
    return asyncio.run(reader.expand(gathered, 4096, allowance))


class Reference:
    """transformers' model and processors for a checkpoint."""

    def __init__(self, folder):
        load = transformers.AutoModelForImageTextToText.from_pretrained
        self.model = load(folder, dtype=torch.float32, attn_implementation="eager").requires_grad_(False)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        self.processor = load_processor(folder, self.model.config.model_type)

    def inputs(self, text, images=(), frames=(), fps=2):
        config, images = self.model.config, list(images) or None
        if config.model_type.startswith("qwen"):
            return self._qwen_inputs(text, images, frames, fps)
        if config.model_type == "llava":
            strategy, extra = (
                config.vision_feature_select_strategy,
                config.vision_config.model_type == "clip_vision_model",
            )
            whole = transformers.LlavaProcessor(
                self.processor, self.tokenizer, 4, strategy, num_additional_image_tokens=extra
            )
        else:  # SmolVLM's own needs torchvision, for videos
            whole = transformers.Idefics3Processor(self.processor, self.tokenizer, image_seq_len=4)
        return dict(whole(text=text, images=images, return_tensors="pt"))

    def logprobs(self, inputs, output_ids):
        """After each token of the prompt, and of the output but its last."""
        ids = torch.cat([inputs["input_ids"], torch.tensor([output_ids[:-1]], dtype=torch.long)], 1)
        inputs = inputs | {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        if self.model.config.model_type.startswith("qwen"):
            inputs["mm_token_type_ids"] = (ids == IMAGE_ID) + 2 * (ids == VIDEO_ID)
        return self.model(**inputs).logits[0].log_softmax(-1)

    def _qwen_inputs(self, text, images, frames, fps):
        """Its whole processor needs torchvision, so a video is made of the image processor's stills."""
        inputs = dict(self.processor(images=images, return_tensors="pt")) if images else {}
        first, *rest = text.split("<image>")
        for grid, after in zip(inputs.get("image_grid_thw", ()), rest):
            first += "<image>" * int(grid.prod() // 4) + after
        if frames:
            stills = self.processor(images=[*frames, *frames[-1:] * (len(frames) % 2)], return_tensors="pt")
            _, rows, columns = stills["image_grid_thw"][0].tolist()
            pairs = stills["pixel_values"].view(-1, 2, rows * columns, 3, 2, 16)[:, :, :, :, 0]
            inputs["pixel_values_videos"] = pairs.permute(0, 2, 3, 1, 4).flatten(2).flatten(0, 1)
            inputs["video_grid_thw"] = torch.tensor([[len(pairs), rows, columns]])
            if self.model.config.model_type == "qwen2_5_vl":
                inputs["second_per_grid_ts"] = torch.tensor([2 / fps])
            if self.model.config.model_type.startswith("qwen3"):
                first = self._with_times(first, inputs["video_grid_thw"], len(frames), fps)
            else:
                first = first.replace("<video>", "<video>" * (len(pairs) * rows * columns // 4))
        return inputs | {"input_ids": self.tokenizer(first, return_tensors="pt")["input_ids"]}

    def _with_times(self, text, grids, count, fps):
        """By the methods of transformers' processor, on an instance that needs no torchvision."""
        processor = object.__new__(transformers.Qwen3VLProcessor)
        vars(processor).update(
            video_processor=SimpleNamespace(merge_size=2, temporal_patch_size=2),
            video_token="<video>",
            vision_start_token="<|vision_start|>",
            vision_end_token="<|vision_end|>",
        )
        metadata = SimpleNamespace(fps=fps, frames_indices=list(range(count)))
        frames = processor.replace_video_token({"video_grid_thw": grids, "video_metadata": [metadata]}, 0)
        return text.replace("<|vision_start|><video><|vision_end|>", "<video>").replace("<video>", frames)
