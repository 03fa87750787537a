"""Who owns each page of the pool: the free list, a cache group's part of the prefix cache, or a request."""
