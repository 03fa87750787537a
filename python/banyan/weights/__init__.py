"""Reads a checkpoint's tensors into a model's parameters, in any format."""
