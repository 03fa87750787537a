"""Tiny random checkpoints of Gemma 3, Gemma 4 and Mistral 3 with their towers, and transformers' reading of them."""

import copy
import inspect
import sys
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import torch
import transformers
from transformers.models.gemma3.image_processing_pil_gemma3 import Gemma3ImageProcessorPil
from transformers.models.gemma4.image_processing_pil_gemma4 import Gemma4ImageProcessorPil
from transformers.models.pixtral.image_processing_pil_pixtral import PixtralImageProcessorPil

from checkpoints import randomize, write_tokenizer
from models.variants import GEMMA3, GEMMA3_ROPE, GEMMA4, GEMMA4_MOE, GEMMA4_SMALL, MINISTRAL3
from vision_checkpoints import IMAGE_ID, TEXT, VIT

TEMPLATES = Path(__file__).parents[1] / "data" / "templates"


class Design(NamedTuple):
    processor: type
    template: str
    special_tokens: dict[str, str]  # by their names in the tokenizer's settings. The first is the placeholder.
    config_ids: dict[str, str]  # the keys of config.json that hold their ids
    plain_tokens: tuple[str, ...] = ()


DESIGNS = {
    "gemma3": Design(
        Gemma3ImageProcessorPil,
        "gemma3",
        {"boi_token": "<start_of_image>", "image_token": "<image_soft_token>", "eoi_token": "<end_of_image>"},
        {"boi_token_index": "boi_token", "image_token_index": "image_token", "eoi_token_index": "eoi_token"},
        tuple("\n" * count for count in range(1, 6)),
    ),
    "gemma4": Design(
        Gemma4ImageProcessorPil,
        "gemma4_v10",
        {"image_token": "<|image|>", "video_token": "<|video|>", "boi_token": "<|image>", "eoi_token": "<image|>"}
        | {"audio_token": "<|audio|>", "boa_token": "<|audio>", "eoa_token": "<audio|>"},
        {f"{name}_token_id": f"{name}_token" for name in ("image", "video", "boi", "eoi")},
    ),
    "mistral3": Design(
        PixtralImageProcessorPil,
        "mistral_medium_3_5",
        {"image_token": "[IMG]", "break_token": "[IMG_BREAK]", "end_token": "[IMG_END]"},
        {"image_token_index": "image_token"},
    ),
}

SIGLIP = {"vision_config": VIT | {"image_size": 32, "vision_use_head": False}, "mm_tokens_per_image": 16}
GEMMA3_SETTINGS = SIGLIP | {"text_config": TEXT | GEMMA3 | {"rope_parameters": GEMMA3_ROPE}}
SQUARE = {"size": {"height": 32, "width": 32}}
CROPS = {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 12}

GEMMA4_VIT = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "patch_size": 2, "head_dim": 8}
GEMMA4_VIT |= {"num_attention_heads": 2, "num_key_value_heads": 2, "position_embedding_size": 1024}
AUDIO = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "output_proj_dims": 16}
BUDGET = {"patch_size": 2, "max_soft_tokens": 70}
BIDIRECTIONAL = {"use_bidirectional_attention": "vision"}
SMALL = GEMMA4_SMALL | {"vocab_size_per_layer_input": TEXT["vocab_size"], "pad_token_id": 3}
HOPPER_HEADS = {"head_dim": 64, "global_head_dim": 128, "sliding_window": 40}  # at which it runs its CUDA kernel


def gemma4(text, **vision):
    return {"text_config": TEXT | text, "vision_config": GEMMA4_VIT | vision}


def mistral3(text):
    vision = VIT | {"model_type": "pixtral", "image_size": 40, "head_dim": 8}
    return {"text_config": TEXT | text, "vision_config": vision, "tie_word_embeddings": False}


# transformers' type and its settings, and the image processor's settings.
MODELS = {
    "gemma 3": ("gemma3", GEMMA3_SETTINGS, SQUARE),
    "gemma 3, pan and scan": ("gemma3", GEMMA3_SETTINGS, SQUARE | CROPS),
    "gemma 4, experts": ("gemma4", gemma4(GEMMA4_MOE | BIDIRECTIONAL, standardize=True), BUDGET),
    "gemma 4, dense": ("gemma4", gemma4(GEMMA4 | BIDIRECTIONAL | HOPPER_HEADS, standardize=True), BUDGET),
    "gemma 4, small": ("gemma4", gemma4(SMALL, use_clipped_linears=True) | {"audio_config": AUDIO}, BUDGET),
    "gemma 4, small and bidirectional": ("gemma4", gemma4(SMALL | BIDIRECTIONAL), BUDGET),
    "mistral 3": (
        "mistral3",
        mistral3(MINISTRAL3 | {"model_type": "ministral3"}),
        {"patch_size": 4, "size": {"longest_edge": 40}},
    ),
}


def write_with_tower(folder, name, original_format=True, template=None):
    model_type, settings, processing = copy.deepcopy(MODELS[name])
    design = DESIGNS[model_type]
    tokenizer = _write_tokenizer(folder, design, template or design.template)
    ids = {key: tokenizer.convert_tokens_to_ids(design.special_tokens[name]) for key, name in design.config_ids.items()}
    config = transformers.AutoConfig.for_model(model_type, **ids, **settings)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    randomize(model)
    _randomize_tower(model)
    model.save_pretrained(folder, save_original_format=original_format)
    design.processor(**processing).save_pretrained(folder)
    return Path(folder)


def _write_tokenizer(folder, design, template):
    write_tokenizer(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(list(design.special_tokens.values()), special_tokens=True)
    tokenizer.add_tokens(list(design.plain_tokens))
    tokenizer.chat_template = (TEMPLATES / f"{template}.jinja").read_text()
    tokenizer.save_pretrained(folder)
    return tokenizer


def _randomize_tower(model):
    generator = torch.Generator().manual_seed(0)
    for name, tensor in model.state_dict().items():
        if tensor.ndim > 3:  # a convolution has more inputs than its last axis
            tensor *= (tensor.shape[-1] / tensor[0].numel()) ** 0.5
        elif name.endswith(("std_bias", "std_scale")):
            tensor.normal_(1.0, 0.3, generator=generator)
        elif name.endswith(("put_min", "put_max")) and "q_proj" not in name:  # those stay infinite
            tensor.fill_(2.0 if name.endswith("max") else -1.5)
        elif name.endswith("position_embedding_table"):
            tensor.normal_(0.0, 0.5, generator=generator)


def _processing_module(family):
    """It imports helpers from the image processor that needs torchvision. The PIL one has them too."""
    package = f"transformers.models.{family}"
    pil = import_module(f"{package}.image_processing_pil_{family}")
    with mock.patch.dict(sys.modules, {f"{package}.image_processing_{family}": pil}):
        return import_module(f"{package}.processing_{family}")


def _gemma4_processor(stills, tokenizer):
    class Processor(_processing_module("gemma4").Gemma4Processor):
        """Takes None for its audio part, and for its video part, which needs torchvision."""

        def check_argument_for_proper_class(self, name, argument):
            pass

        def validate_inputs(self, **inputs):
            pass

    return Processor(None, stills, tokenizer, None)


class Reference:
    """transformers' model and whole processor for a checkpoint. In a text, <image> and <video> are placeholders."""

    def __init__(self, folder, **processing):
        load = transformers.AutoModelForImageTextToText.from_pretrained
        self.model = load(folder, dtype=torch.float32, attn_implementation="eager").requires_grad_(False)
        self._type = self.model.config.model_type
        design = DESIGNS[self._type]
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder, extra_special_tokens=design.special_tokens)
        self._stills = design.processor.from_pretrained(folder, **processing)
        self._options = {}
        if self._type == "gemma3":
            self.processor = transformers.Gemma3Processor(self._stills, self.tokenizer, image_seq_length=16)
            self._options = CROPS if self._stills.do_pan_and_scan else {}
        elif self._type == "gemma4":
            self.processor = _gemma4_processor(self._stills, self.tokenizer)
            self._options = {"padding": False}
        else:
            whole = _processing_module("pixtral").PixtralProcessor
            self.processor = whole(self._stills, self.tokenizer, patch_size=4, spatial_merge_size=2)

    def spelled(self, text):
        """With the model's own placeholders."""
        placeholder = self.tokenizer.convert_ids_to_tokens(IMAGE_ID)
        return text.replace("<image>", placeholder).replace("<video>", "<|video|>")

    def inputs(self, text, images=(), frames=(), fps=2):
        text = self.spelled(text)
        video = {}
        if frames:
            text, video = self._with_video(text, frames, fps)
        found = self.processor(text=text, images=list(images) or None, return_tensors="pt", **self._options)
        return dict(found) | video

    def logprobs(self, inputs, output_ids):
        """After each token of the prompt, and of the output but its last."""
        output = torch.tensor([output_ids[:-1]], dtype=torch.long)
        ids = torch.cat([inputs["input_ids"], output], 1)
        inputs = inputs | {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        for name in inputs.keys() & {"token_type_ids", "mm_token_type_ids"}:
            inputs[name] = torch.cat([inputs[name], torch.zeros_like(output)], 1)
        return self.model(**inputs).logits[0].log_softmax(-1)

    def _with_video(self, text, frames, fps):
        """Gemma 4's. Its frames are stills at the video processor's budget."""
        stills = self._stills(images=frames, max_soft_tokens=70, return_tensors="pt")
        metadata = SimpleNamespace(fps=fps, timestamps=[index / fps for index in range(len(frames))])
        counts = {"num_soft_tokens_per_video": stills["num_soft_tokens_per_image"], "video_metadata": [metadata]}
        video = {"pixel_values_videos": stills["pixel_values"], "video_position_ids": stills["image_position_ids"]}
        if "num_frames_per_video" in inspect.signature(self.model.model.forward).parameters:
            video["num_frames_per_video"] = torch.tensor([len(frames)])
        else:  # transformers 5.17 has an axis for the videos
            video = {name: tensor[None] for name, tensor in video.items()}
        return text.replace("<|video|>", self.processor.replace_video_token(counts, 0)), video
