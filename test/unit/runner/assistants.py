"""Tiny assistants for Gemma 4, written and run by transformers."""

import copy
import json

import pytest
import torch
import transformers

from checkpoints import TINY, randomize

LAYER_TYPES = ["sliding_attention", "sliding_attention", "full_attention"]
OWN_SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 3, "num_attention_heads": 2}
OWN_SIZES |= {"layer_types": LAYER_TYPES, "hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
LIKE_THE_TARGET = "sliding_window", "attention_k_eq_v", "global_head_dim", "num_global_key_value_heads"
CLUSTERED = {"use_ordered_embeddings": True, "num_centroids": 20, "centroid_intermediate_top_k": 4}


def write_assistant(folder, target_settings, **own):
    """`target_settings` are those of a variant."""
    if "gemma4_assistant" not in transformers.CONFIG_MAPPING:
        pytest.skip("this version of transformers lacks Gemma 4's assistant")
    text = TINY | OWN_SIZES | {key: target_settings[key] for key in LIKE_THE_TARGET if key in target_settings}
    text = transformers.AutoConfig.for_model("gemma4_text", **copy.deepcopy(text))
    config = transformers.Gemma4AssistantConfig(text_config=text, backbone_hidden_size=TINY["hidden_size"], **own)
    assistant = transformers.Gemma4AssistantForCausalLM._from_config(config, attn_implementation="eager").eval()
    randomize(assistant, seed=1)
    if assistant.masked_embedding:
        order = torch.randperm(text.vocab_size, generator=torch.Generator().manual_seed(0))
        assistant.masked_embedding.token_ordering.copy_(order)
    assistant.save_pretrained(folder)
    return assistant


def change_config(folder, text=(), **changes):
    keys = json.loads((folder / "config.json").read_text()) | changes
    keys["text_config"].update(text)
    (folder / "config.json").write_text(json.dumps(keys))


def run_assistant(model, assistant, texts, drafts):
    """The logits after the texts' last token, and after each of `drafts` [rows, any], as transformers' generator runs.

    A sliding block is given the last window of keys, which is what the model's cache holds after a step of decoding.
    """
    output = model.model(texts[:, :-1], use_cache=False, return_shared_kv_states=True)
    window = model.config.sliding_window
    kv = {"full_attention": output.shared_kv_states["full_attention"]}
    kv["sliding_attention"] = [x[:, :, -window:] for x in output.shared_kv_states["sliding_attention"]]
    position = torch.tensor([[texts.shape[1] - 1]])
    state, logits = output.last_hidden_state[:, -1:], []
    for token in torch.cat([texts[:, -1:], drafts], 1).split(1, 1):
        joined = torch.cat([model.get_input_embeddings()(token), state], 2)
        drafted = assistant(inputs_embeds=joined, position_ids=position, shared_kv_states=kv)
        state = drafted.last_hidden_state
        logits.append(drafted.logits)
    return torch.cat(logits, 1)
