"""Who owns each KV page: the free list, the radix tree or a request."""
