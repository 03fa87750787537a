"""Quantized weights: how checkpoints store them, and how products hold them."""
