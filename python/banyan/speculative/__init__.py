"""Speculative decoding: drafters that guess the tokens which the next step verifies."""
