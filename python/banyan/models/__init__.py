"""One decoder, its families and their checkpoints."""
