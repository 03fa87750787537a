"""Quantized weights: how checkpoints store them, and how matmuls hold them."""
