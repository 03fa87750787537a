"""Conversations in, events out: templates, tool-call formats and the parser."""
