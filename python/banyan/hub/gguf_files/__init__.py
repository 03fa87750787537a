"""Presents a GGUF file as a checkpoint folder."""
