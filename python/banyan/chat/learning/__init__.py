"""Finds out how a model converses, by rendering trial conversations with its chat template."""
