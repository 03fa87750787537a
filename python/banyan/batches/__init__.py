"""Answers JSONL files of requests. It knows endpoints only as functions, so it serves with or without HTTP."""
