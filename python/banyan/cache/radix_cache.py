"""The prefix cache: a radix tree of full, committed KV pages."""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from banyan.cache.keys import TOKEN_BYTES, common_length
from banyan.cache.page_pool import PagePool, Use, eviction_order


@dataclass(eq=False, slots=True, repr=False)
class Node:
    """A run of pages. A split adds a node above it, so a locked node always ends at the same token."""

    parent: "Node | None"
    edge: tuple[str, bytes]  # its name among its siblings: the salt, and its first page's tokens
    key: bytearray
    pages: list[int]
    children: "dict[tuple[str, bytes], Node]" = field(default_factory=dict)
    locks: int = 0  # requests whose prefix ends here, plus children that are locked
    awaited: int = 0  # awaited prefixes that end here, plus children that are awaited

    def text(self) -> tuple[str, bytes, list[int]]:
        """The salt, the key and the pages from the root to its end."""
        path = []
        node = self
        while node.parent is not None:
            path.append(node)
            node = node.parent
        path.reverse()
        return self.edge[0], b"".join(node.key for node in path), [page for node in path for page in node.pages]


class RadixCache:
    """Full attention's pages, of which it holds at most `limit`. Implements page_pool.Tenant.

    Every `key` is a whole number of pages, in the form of `keys.encode`.
    """

    def __init__(self, pool: PagePool, page_size: int, limit: int) -> None:
        self.pool = pool
        self.limit = limit
        self.page_bytes = page_size * TOKEN_BYTES
        self.root = Node(None, ("", b""), bytearray(), [], locks=1)
        # Each node that is neither locked nor awaited, with the time of its last use. The oldest comes first, and is
        # always a leaf, because a node is let go after all those below it.
        self.unlocked: OrderedDict[Node, Use] = OrderedDict()
        self.evictable_pages = 0  # those of awaited nodes too
        self.used = 0  # pages in the tree, and those that requests have allocated
        self.on_evict: list[Callable[[list[int]], None]] = []  # each is told the pages that leave the tree
        self.before_evict: Callable[[Node, list[int]], None] = lambda leaf, pages: None  # not told of `clear`
        self.can_resume_after: Callable[[int], bool] = lambda page: True
        pool.tenants.append(self)

    @property
    def room(self) -> int:
        """How many more pages the limit lets requests hold."""
        return self.limit - self.used + self.evictable_pages

    @property
    def available(self) -> int:
        return min(self.room, self.pool.available)

    @property
    def free_pages(self) -> int:
        """How many pages it could take without evicting any."""
        return min(self.limit - self.used, len(self.pool.free))

    def fits_over_cold(self, count: int) -> bool:
        """Whether taking so many pages would evict only what is unlikely to be used again."""
        under_limit = self.pool.has_cold([self], self.used + count - self.limit)
        return under_limit and self.pool.has_cold(self.pool.tenants, count - len(self.pool.free))

    def allocate(self, count: int) -> list[int]:
        """Takes up to `available` pages, and evicts no more than it must."""
        while self.used + count > self.limit:
            self.pool.evict_from([self], self.used + count - self.limit)
        pages = self.pool.allocate(count)
        self.used += count
        return pages

    def free(self, pages: list[int]) -> None:
        self.used -= len(pages)
        self.pool.release(pages)

    def by_age(self) -> Iterator[tuple[Use, int]]:
        return ((use, len(node.pages)) for node, use in self.unlocked.items())

    def evict(self, pages: int, used_by: int | None = None) -> None:
        """Trims so many pages off one leaf, and then any after which no text could resume."""
        leaf: Node | None = next(node for node in eviction_order(self.unlocked, used_by) if not node.children)
        while leaf is not None and not leaf.children and leaf in self.unlocked:
            keep = max(len(leaf.pages) - pages, 0)
            while keep and not self.can_resume_after(leaf.pages[keep - 1]):
                keep -= 1
            if keep < len(leaf.pages):
                self.before_evict(leaf, leaf.pages[keep:])
            self._trim(leaf, keep)
            leaf = None if keep else leaf.parent
            pages = 0

    def clear(self) -> None:
        """Discards every page that is neither locked nor awaited."""
        while self.unlocked:
            self._trim(next(iter(self.unlocked)), keep=0)

    def peek(self, salt: str, key: bytes) -> list[int]:
        """The cached leading pages of `key`. Looking is no use of them, so their age stays."""
        pages: list[int] = []
        for node, matched in self._follow(self.root, salt, key):
            pages += node.pages[:matched]
        return pages

    def count_locked(self, salt: str, key: bytes) -> int:
        """How many leading pages of `key` some request holds."""
        return sum(matched for node, matched in self._follow(self.root, salt, key) if node.locks)

    def nodes(self) -> list[Node]:
        nodes = [self.root]
        for node in nodes:
            nodes.extend(node.children.values())
        return nodes

    def lock_prefix(self, salt: str, key: bytes) -> tuple[Node, list[int]]:
        """The cached leading pages of `key`. They stay until their node is unlocked."""
        node, pages = self._descend(self.root, salt, key)
        self._lock(node)
        return node, pages

    def extend(self, start: Node, salt: str, key: bytes, pages: list[int]) -> tuple[Node, list[int]]:
        """Adds the pages that follow a locked node, and moves the lock to their end.

        Returns that end, and the pages that the tree already had for the start of `key`. The
        caller's copies of those remain the caller's; the rest of `pages` now belong to the tree.
        """
        node, existing = self._descend(start, salt, key)
        if len(existing) < len(pages):
            rest = key[len(existing) * self.page_bytes :]
            leaf = Node(node, (salt, rest[: self.page_bytes]), bytearray(rest), pages[len(existing) :])
            node.children[leaf.edge] = leaf
            node = leaf
            self.evictable_pages += len(leaf.pages)
        self._lock(node)
        self.unlock(start)
        return node, existing

    def unlock(self, node: Node) -> None:
        node.locks -= 1
        while node.locks == 0 and node.parent is not None:
            if not node.awaited:
                self.unlocked[node] = self.pool.now()
            self.evictable_pages += len(node.pages)
            node = node.parent
            node.locks -= 1

    def await_prefix(self, salt: str, key: bytes) -> tuple[Node, list[int]]:
        """The cached leading pages of `key`. They count as evictable, but stay until `stop_awaiting`."""
        end, pages = self.lock_prefix(salt, key)
        node = end
        node.awaited += 1
        while node.awaited == 1 and node.parent is not None:
            node = node.parent
            node.awaited += 1
        self.unlock(end)
        return end, pages

    def stop_awaiting(self, node: Node) -> None:
        node.awaited -= 1
        while node.awaited == 0 and node.parent is not None:
            if not node.locks:
                self.unlocked[node] = self.pool.now()
            node = node.parent
            node.awaited -= 1

    def _trim(self, leaf: Node, keep: int) -> None:
        evicted = leaf.pages[keep:]
        for notify in self.on_evict:
            notify(evicted)
        self.free(evicted)
        self.evictable_pages -= len(evicted)
        del leaf.key[keep * self.page_bytes :]
        del leaf.pages[keep:]
        if keep == 0 and leaf.parent is not None:
            del leaf.parent.children[leaf.edge]
            del self.unlocked[leaf]

    def _lock(self, node: Node) -> None:
        node.locks += 1
        while node.locks == 1 and node.parent is not None:
            self.unlocked.pop(node, None)
            self.evictable_pages -= len(node.pages)
            node = node.parent
            node.locks += 1

    def _follow(self, node: Node, salt: str, key: bytes) -> Iterator[tuple[Node, int]]:
        """Each node along `key`, with how many of its pages match. Only the last can match in part."""
        offset = 0
        while child := node.children.get((salt, key[offset : offset + self.page_bytes])):
            end = offset + len(child.key)
            if not key.startswith(child.key, offset):
                yield child, common_length(child.key, key[offset:end]) // self.page_bytes
                return
            yield child, len(child.pages)
            node, offset = child, end

    def _descend(self, node: Node, salt: str, key: bytes) -> tuple[Node, list[int]]:
        """The node where the match ends, which the caller must lock, and the pages on the way to it."""
        pages: list[int] = []
        for child, matched in self._follow(node, salt, key):
            node = child if matched == len(child.pages) else self._split(node, child, matched)
            pages += node.pages
        return node, pages

    def _split(self, parent: Node, lower: Node, num_pages: int) -> Node:
        cut = num_pages * self.page_bytes
        upper = Node(parent, lower.edge, lower.key[:cut], lower.pages[:num_pages])
        upper.locks = min(lower.locks, 1)
        upper.awaited = min(lower.awaited, 1)
        del lower.key[:cut]
        del lower.pages[:num_pages]
        lower.parent = upper
        lower.edge = upper.edge[0], bytes(lower.key[: self.page_bytes])
        parent.children[upper.edge] = upper
        upper.children[lower.edge] = lower
        return upper
