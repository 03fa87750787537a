"""Constrained decoding on llguidance."""
