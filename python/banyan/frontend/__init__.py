"""The HTTP process's side of the engine: tokenizing, validating, routing and counting requests."""
