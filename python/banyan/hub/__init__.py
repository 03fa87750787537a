"""Finds and reads a checkpoint's files, on disk or on the hub."""
