"""From hidden states to tokens and their logprobs."""
