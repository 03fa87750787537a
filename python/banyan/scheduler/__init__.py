"""Decides what each step computes. Imports no torch and no sockets."""
