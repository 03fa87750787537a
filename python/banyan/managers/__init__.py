"""The three processes' loops."""
