"""Banyan, an OpenAI-compatible LLM serving runtime."""
