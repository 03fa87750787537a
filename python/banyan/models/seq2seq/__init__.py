"""Encoder-decoders: the prompt goes to an encoder, and a decoder writes the output while attending across to it."""
