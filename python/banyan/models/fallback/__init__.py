"""Serves a model that has no family, on transformers' code and our attention."""
