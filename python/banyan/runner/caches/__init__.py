"""The device's side of the cache groups: one pool of pages, and each group's tables and kernels on it."""
