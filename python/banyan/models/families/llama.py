"""Llama and its closest kin: Mistral, Mixtral, Phi-3 and SmolLM3."""

from banyan.models.families.decoder import DecoderFamily
from banyan.models.families.settings import LOCAL_EXPERTS, NO_BIASES
from banyan.weights.names import LLAMA_WEIGHTS, NameRule

_MISTRAL = {"max_position_embeddings": 131072, "num_key_value_heads": 8}

LLAMA = DecoderFamily(defaults={"max_position_embeddings": 2048}, fixed={"sliding_window": None})

MISTRAL = DecoderFamily(defaults=_MISTRAL | {"sliding_window": 4096}, fixed=NO_BIASES)

MIXTRAL = DecoderFamily(
    defaults=_MISTRAL
    | {
        "rope_theta": 1e6,
        "rms_norm_eps": 1e-5,
        "num_experts": 8,
        "num_experts_per_tok": 2,
    },
    fixed=NO_BIASES,
    spellings=LOCAL_EXPERTS,
    weight_map=(
        *LLAMA_WEIGHTS,
        NameRule(r"\.block_sparse_moe\.", ".mlp."),
        NameRule(r"\.w1\.", ".gate_proj."),
        NameRule(r"\.w2\.", ".down_proj."),
        NameRule(r"\.w3\.", ".up_proj."),
    ),
)

PHI3 = DecoderFamily(
    defaults={
        "max_position_embeddings": 4096,
        "original_max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
    },
    fixed=NO_BIASES | {"layer_types": None},
)

SMOLLM3 = DecoderFamily(
    defaults={
        "max_position_embeddings": 32768,
        "rope_theta": 2e6,
        "tie_word_embeddings": True,
        "num_key_value_heads": 4,
        "use_sliding_window": False,
        "no_rope_layers": None,
        "no_rope_layer_interval": 4,
    },
    slides=lambda keys, layer: keys.use_sliding_window and not keys.rotates(layer),
)
