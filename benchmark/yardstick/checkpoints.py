"""Writes a shape as a Hugging Face checkpoint with seeded random weights: checkpoints.py SHAPE FOLDER

Every token that these models can choose is one space-led word, so a client can
count an answer's tokens, and recover their ids, from its text alone.
"""

import argparse
import json
import math
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from shapes import BYTE_TOKENS, SPECIAL_TOKENS, Config, shape, words
from tensors import published_name, stored_as, tensor_shapes

CHAT_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m['role'] }}\n{{ m['content'] }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
WEIGHT_STD = 0.02
LOGIT_STD = 5.0  # makes the next-token distribution about as peaked as a trained model's
SHARD_BYTES = 2 << 30
BLOCK = 128
INT4_GROUP = 32
INT4_STD = 4.3  # of codes from -7 to 7
FP4_VALUES = [sign * value for sign in (1, -1) for value in (0, 0.5, 1, 1.5, 2, 3, 4, 6)]


def write_checkpoint(config: Config, folder: Path, dense: bool = False) -> None:
    """With `dense`, the values of a quantized shape are stored in bfloat16, for transformers to read."""
    folder.mkdir(parents=True, exist_ok=True)
    _write_tokenizer(config, folder)
    _write_weights(config, folder, dense)
    vocabulary = config["vocab_size"]
    settings = dict(torch_dtype="bfloat16", hidden_act="silu", attention_bias=False) | config
    settings |= dict(bos_token_id=vocabulary - 3, eos_token_id=vocabulary - 1)
    if (quantization := settings.pop("quantization_config", None)) and not dense:
        plain = [n for n, size in tensor_shapes(config) if len(size) > 1 and stored_as(config, n) == "bf16"]
        modules = [published_name(config, name).removesuffix(".weight") for name in plain]
        ignored = {} if "ignore" in quantization else {"modules_to_not_convert": modules}
        settings["quantization_config"] = ignored | quantization
    if config["model_type"] == "muse_glimmer_text":
        settings = _with_unused_tower(settings)
    (folder / "config.json").write_text(json.dumps(settings, indent=1))


def _with_unused_tower(text: Config) -> Config:
    """Muse Glimmer has no class for its text model alone. The tower is tiny, and has no weights."""
    tower = dict(hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=1)
    outer = {key: text[key] for key in ("architectures", "torch_dtype", "tie_word_embeddings")}
    return outer | dict(model_type="muse_glimmer", text_config=text, vision_config=tower)


def _write_tokenizer(config: Config, folder: Path) -> None:
    pieces = ["Ġ" + word for word in words(config)]
    vocab = {piece: i for i, piece in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()) + pieces)}
    tokenizer = Tokenizer(models.BPE(vocab, [(piece[:-1], piece[-1]) for piece in pieces]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = dict(
        tokenizer_class="PreTrainedTokenizerFast",
        eos_token=SPECIAL_TOKENS[-1],
        chat_template=CHAT_TEMPLATE,
        model_max_length=config["max_position_embeddings"],
    )
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def _draw(config: Config, name: str, noise: torch.Tensor) -> torch.Tensor:
    """A tensor's values, from standard normal noise of its size."""
    head = "model.embed_tokens.weight" if config["tie_word_embeddings"] else "lm_head.weight"
    # Gemma scales its tied embedding up, and at the usual size would only repeat its last token.
    head_std = WEIGHT_STD / (30 if config["model_type"].startswith("gemma") else 1)
    added_to_norms = int(config["model_type"].startswith("qwen3_5") and "norm" in name and "linear_attn" not in name)
    if config["model_type"] == "muse_glimmer_text":
        added_to_norms = int(name.endswith("layernorm.weight"))
    if name == "model.norm.weight":
        logit_std = head_std * len(noise) ** 0.5 * config.get("output_multiplier", 1)
        return (1 + 0.1 * noise) * LOGIT_STD / logit_std - added_to_norms
    if name.endswith("A_log"):  # heads that forget within ten tokens, and within a thousand
        return noise * 1.5 - 4
    if name.endswith("bias"):
        return noise * WEIGHT_STD
    if name.endswith("conv1d.weight"):
        return noise / 2
    if name.endswith("k_norm.weight") and "global_head_dim" in config:  # Gemma 4 does not scale its scores
        return (1 + 0.1 * noise) * 2 / len(noise) ** 0.5
    if name.endswith("router.proj.weight"):  # Gemma 4 scales its router's input down
        return noise * 2
    if noise.dim() == 1:
        return 1 + 0.1 * noise - added_to_norms
    if name == head:  # only words get a logit, so only words are chosen
        noise[:BYTE_TOKENS] = noise[-len(SPECIAL_TOKENS) :] = 0
        return noise.mul_(head_std)
    if "embed_tokens" in name:  # keeps tokens distinct, and so expert routing spread
        return noise
    return noise.mul_(WEIGHT_STD)


def _fp8(name: str, weight: torch.Tensor, dense: bool) -> dict[str, torch.Tensor]:
    blocks = weight.view(weight.shape[0] // BLOCK, BLOCK, -1, BLOCK)
    scales = (blocks.abs().amax((1, 3), keepdim=True) / 440).bfloat16()
    codes = (blocks / scales).to(torch.float8_e4m3fn)
    if dense:
        return {name: (codes.float() * scales).view_as(weight).bfloat16()}
    return {name: codes.view_as(weight), f"{name}_scale_inv": scales[:, 0, :, 0].contiguous()}


def _mxfp4(name: str, size: tuple[int, ...], generator: torch.Generator, dense: bool) -> dict[str, torch.Tensor]:
    experts, inputs, outputs = size
    where = dict(generator=generator, device=generator.device, dtype=torch.uint8)
    blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), **where)
    scales = torch.randint(118, 120, blocks.shape[:-1], **where)
    if not dense:
        return {f"{name}_blocks": blocks, f"{name}_scales": scales}
    table = torch.tensor(FP4_VALUES, device=blocks.device, dtype=torch.bfloat16)
    values = table[torch.stack([blocks & 15, blocks >> 4], -1).flatten(-2).int()]
    return {name: (values * torch.exp2(scales[..., None].bfloat16() - 127)).flatten(-2).mT.contiguous()}


def _int4(name: str, size: tuple[int, ...], generator: torch.Generator, dense: bool) -> dict[str, torch.Tensor]:
    """As compressed-tensors packs it: codes with 8 added, and the first of two in a byte's low half."""
    outputs, inputs = size
    where = dict(generator=generator, device=generator.device)
    codes = torch.randint(1, 16, size, dtype=torch.uint8, **where)
    spread = 1 + 0.1 * torch.randn(outputs, inputs // INT4_GROUP, **where)
    scales = (spread * WEIGHT_STD / INT4_STD).bfloat16()
    if dense:
        return {name: (codes.bfloat16() - 8) * scales.repeat_interleave(INT4_GROUP, 1)}
    words = (codes[:, ::2] | codes[:, 1::2] << 4).view(torch.int32)
    return {f"{name}_packed": words, f"{name}_scale": scales, f"{name}_shape": torch.tensor(size)}


def _write_weights(config: Config, folder: Path, dense: bool) -> None:
    generator = torch.Generator("cuda" if torch.cuda.is_available() else "cpu").manual_seed(0)

    def stored(name: str, size: tuple[int, ...]) -> dict[str, torch.Tensor]:
        if (kind := stored_as(config, name)) == "mxfp4":
            return _mxfp4(name, size, generator, dense)
        if kind == "int4":
            return _int4(name, size, generator, dense)
        values = _draw(config, name, torch.randn(size, generator=generator, device=generator.device))
        return _fp8(name, values, dense) if kind == "fp8" else {name: values.bfloat16()}

    shards: list[list[tuple[str, tuple[int, ...]]]] = [[]]
    filled = 0
    for name, size in tensor_shapes(config):
        if filled >= SHARD_BYTES:
            shards.append([])
            filled = 0
        shards[-1].append((name, size))
        filled += 2 * math.prod(size)
    weight_map: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        file = f"model-{number:05d}-of-{len(shards):05d}.safetensors"
        tensors = {
            published_name(config, key): value.cpu()
            for name, size in shard
            for key, value in stored(name, size).items()
        }
        save_file(tensors, folder / file, metadata={"format": "pt"})
        weight_map |= dict.fromkeys(tensors, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--layers", type=int)
    parser.add_argument("--dense", action="store_true")
    args = parser.parse_args()
    write_checkpoint(shape(args.shape, args.layers), args.folder, args.dense)
