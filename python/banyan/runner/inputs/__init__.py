"""What a step takes in beside token ids: LoRA adapters, M-RoPE positions, images and an encoder's KV."""
