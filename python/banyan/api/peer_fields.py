"""The fields of SGLang's, vLLM's and OpenAI's requests that would change the reply if they were ignored.

Each maps to what to do instead. A body that declares one supports it, and any other answers it with a 400.
"""

_OF_MEDIA = "Start the server with --mm-process-config."
_OF_CHOICES = "Use /v1/chat/completions or /v1/completions."

SAMPLING = {
    "structural_tag": "Use `tools`, a JSON schema or a grammar.",
    "use_beam_search": "Use `n`.",
    "beam_width": "Use `n`.",
    "repetition_detection": "Use `stop_regex`, or a penalty.",
    "watermark": "",
    "watermarking": "",
}

# What replaces or reaches into the prompt.
PROMPT = {
    "audio_data": "",
    "use_audio_in_video": "",
    "prompt_embeds": "Use `input_embeds` on /generate.",
    "embed_override_token_id": "",
    "positional_embed_overrides": "",
    "bidir_prefix_len": "",
    "multi_item_delimiter_indices": "",
    "token_indices_to_pool": "",
    "doc_split_options": "",
    **dict.fromkeys(["mm_processor_kwargs", "media_io_kwargs", "images_config", "video_config"], _OF_MEDIA),
    **dict.fromkeys(["max_dynamic_patch", "min_dynamic_patch"], _OF_MEDIA),
    **dict.fromkeys(["image_max_dynamic_patch", "video_max_dynamic_patch"], _OF_MEDIA),
}

# What a trainer asks to have returned.
RETURNED = {
    "return_routed_experts": "",
    "return_indexer_topk": "",
    "return_entropy": "",
    "return_bytes": "",
    "return_sampling_mask": "",
    "return_flat_raw_sampling_mask": "",
    "return_flat_raw_top_logprobs": "Read the lists of logprobs.",
    "return_flat_raw_output_top_logprobs": "Read the lists of logprobs.",
    "sampling_logprobs_mode": "Start the server with --logprobs-mode.",
    "return_pooled_hidden_states": "",
}

OPENAI_GENERATION = {
    **SAMPLING,
    **PROMPT,
    **RETURNED,
    "logits_processors": "Use `custom_logit_processor`.",
    "vllm_xargs": "Use `custom_params`.",
    "kv_transfer_params": "Use `bootstrap_room`.",
    "ec_transfer_params": "",
    "session_params": "Use /generate.",
    "return_hidden_states": "Use /generate.",
    "return_meta_info": "Use /generate.",
    "return_cached_tokens_details": "Read `usage`.",
    "return_spec_tokens_details": "Use /generate.",
    "return_token_offsets": "",
    "return_prompt_text": "Use `return_token_ids`, and /detokenize.",
    "return_input_ids_in_sglext": "Use `return_token_ids`.",
    "return_output_ids_in_sglext": "Use `return_token_ids`.",
    "input_ids": "Use /v1/chat/completions, or send the ids as the `prompt` of /v1/completions.",
    "prompt_logprobs": _OF_CHOICES,
    "logprob_token_ids": _OF_CHOICES,
    "truncate_prompt_tokens": _OF_CHOICES,
    "return_tokens_as_token_ids": _OF_CHOICES,
    "return_prompt_token_ids": _OF_CHOICES,
    "return_weight_versions": _OF_CHOICES,
}

GENERATE = {
    **PROMPT,
    **RETURNED,
    "watermark": "",
    "token_ids_logprob_rows": "Use `token_ids_logprob`.",
    "require_reasoning": "Use /v1/chat/completions.",
    "max_thinking_tokens": "Use `thinking_token_budget` on /v1/chat/completions.",
    "decision_layout": "",
}

POOLING = {
    **PROMPT,
    **RETURNED,
    "lora_path": "",
    "input_embeds": "",
    "image_data": "",
    "video_data": "",
    "padding": "",
    "return_prompt_token_ids": "Use /tokenize.",
}

SCORE = {
    **PROMPT,
    **RETURNED,
    "return_token_logprobs": "Take the logarithms of `scores`.",
    "score_extraction_token": "",
}
