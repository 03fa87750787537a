"""The engine inside another program, without HTTP."""
