"""What a block does between its norms: attention of every kind, Gated DeltaNet, an MLP or experts."""
