"""Moves KV pages beside the steps: to and from host memory, and from a prefill server to a decode server."""
