"""The KV pools: their layout, their memory, and the tables of models that have several."""
