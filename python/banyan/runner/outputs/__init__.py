"""What a step makes of the last hidden states: sampled tokens and their logprobs, or pooled vectors."""
