"""The model families, by their names in config.json."""

from banyan.hub.checkpoint import find_architecture
from banyan.media.families import VISION_FAMILIES, find_vision
from banyan.models.families import (
    bert,
    deepseek,
    gemma,
    gemma4,
    glm,
    gpt2,
    gpt_oss,
    llama,
    minimax,
    mistral3,
    mllama,
    muse,
    nemotron_h,
    qwen,
    seq2seq,
)
from banyan.models.families.family import Family, Keys
from banyan.settings.config import StartupError

FAMILIES: dict[str, Family] = {
    "LlamaForCausalLM": llama.LLAMA,
    "MistralForCausalLM": llama.MISTRAL,
    "MinistralForCausalLM": llama.MISTRAL,
    "Ministral3ForCausalLM": mistral3.MINISTRAL3,
    "Mistral3ForConditionalGeneration": mistral3.MISTRAL3_TEXT_PART,
    "MixtralForCausalLM": llama.MIXTRAL,
    "Qwen2ForCausalLM": qwen.QWEN2,
    "Qwen2MoeForCausalLM": qwen.QWEN2_MOE,
    "Qwen3ForCausalLM": qwen.QWEN3,
    "Qwen3MoeForCausalLM": qwen.QWEN3_MOE,
    "Qwen3NextForCausalLM": qwen.QWEN3_NEXT,
    "Qwen3_5ForCausalLM": qwen.QWEN3_5,
    "Qwen3_5ForConditionalGeneration": qwen.QWEN3_5,
    "Qwen3_5MoeForCausalLM": qwen.QWEN3_5_MOE,
    "Qwen3_5MoeForConditionalGeneration": qwen.QWEN3_5_MOE,
    "Glm4MoeForCausalLM": glm.GLM4_MOE,
    "Glm4MoeLiteForCausalLM": deepseek.GLM4_MOE_LITE,
    "DeepseekV2ForCausalLM": deepseek.DEEPSEEK_V2,
    "DeepseekV3ForCausalLM": deepseek.DEEPSEEK_V3,
    "KimiK25ForConditionalGeneration": deepseek.KIMI_K25_TEXT_PART,
    "Kimi_K25ForConditionalGeneration": deepseek.KIMI_K25_TEXT_PART,
    "MiniMaxM2ForCausalLM": minimax.MINIMAX_M2,
    "MuseGlimmerForConditionalGeneration": muse.MUSE_GLIMMER,
    "NemotronHForCausalLM": nemotron_h.NEMOTRON_H,
    "GptOssForCausalLM": gpt_oss.GPT_OSS,
    "Gemma2ForCausalLM": gemma.GEMMA2,
    "Gemma3ForCausalLM": gemma.GEMMA3,
    "Gemma3ForConditionalGeneration": gemma.GEMMA3_TEXT_PART,
    "Gemma4ForCausalLM": gemma4.GEMMA4,
    "Gemma4ForConditionalGeneration": gemma4.GEMMA4,
    "Phi3ForCausalLM": llama.PHI3,
    "SmolLM3ForCausalLM": llama.SMOLLM3,
    "GPT2LMHeadModel": gpt2.GPT2,
}

# These come only inside a checkpoint that sees.
_TEXT_PARTS: dict[str, Family] = {"MllamaForCausalLM": mllama.MLLAMA, "Qwen3VLMoeTextModel": qwen.QWEN3_VL_MOE}

ENCODER_DECODERS: dict[str, Family] = {
    "T5ForConditionalGeneration": seq2seq.T5,
    "T5WithLMHeadModel": seq2seq.T5,
    "BartForConditionalGeneration": seq2seq.BART,
}

# These only pool, and go by the start of an architecture's name.
ENCODERS: dict[str, Family] = {"Bert": bert.BERT, "Roberta": bert.ROBERTA, "XLMRoberta": bert.ROBERTA}


def has_family(config: Keys) -> bool:
    return any(find_architecture(config, table) for table in (FAMILIES, ENCODER_DECODERS, VISION_FAMILIES))


def find_family(config: Keys) -> Family:
    if family := find_architecture(config, FAMILIES) or find_architecture(config, ENCODER_DECODERS):
        return family
    if vision := find_vision(config):
        from banyan.models.vision.text import text_family  # importing transformers takes seconds

        return text_family(vision, config, FAMILIES | _TEXT_PARTS)
    supported = ", ".join(dict.fromkeys([*FAMILIES, *VISION_FAMILIES, *ENCODER_DECODERS]))
    raise StartupError(f"config.json has the architectures {config.get('architectures')}. Supported: {supported}.")
