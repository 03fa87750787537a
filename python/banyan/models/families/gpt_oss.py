"""gpt-oss: attention sinks, a window in every other layer, and experts in MXFP4."""

from banyan.models.families.decoder import DecoderFamily
from banyan.models.families.settings import LOCAL_EXPERTS
from banyan.weights.names import NameRule, deinterleave, transpose

GPT_OSS = DecoderFamily(
    defaults={
        "max_position_embeddings": 131072,
        "rope_theta": 150_000.0,
        "rms_norm_eps": 1e-5,
        "head_dim": 64,
        "attention_bias": True,
        "sliding_window": 128,
        "num_key_value_heads": 8,
        "num_experts": 128,
        "num_experts_per_tok": 4,
        "swiglu_limit": 7.0,
        "swiglu_alpha": 1.702,
    },
    fixed={"mlp_bias": True},
    spellings=LOCAL_EXPERTS,
    slides=lambda keys, layer: layer % 2 == 0,
    weight_map=(
        NameRule(r"\.router\.", ".gate."),
        NameRule(r"\.experts\.(gate_up|down)_proj$", relayout=transpose),
        NameRule(r"\.experts\.gate_up_proj", relayout=deinterleave),
    ),
    sinks=True,
    takes_mxfp4=True,
)
