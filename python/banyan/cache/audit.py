"""Checks that every page has one owner. It visits the whole pool, so it is for tests and debugging."""

from collections import Counter
from collections.abc import Iterable

from banyan.cache.radix_cache import Node, RadixCache


class AuditError(Exception):
    """The accounts of pages or locks do not balance."""


def audit(cache: RadixCache, private: Iterable[int], prefixes: Iterable[tuple[Node, list[int]]]) -> None:
    """`private` is every page held outside the pool and the tree; `prefixes` is each lock, with its holder's pages."""
    nodes = cache.nodes()
    owned = [*cache.pool.free, *private, *(page for node in nodes for page in node.pages)]
    everything = range(1, cache.pool.num_pages + 1)
    if sorted(owned) != list(everything):
        owners = Counter(owned)
        twice = sorted(page for page, count in owners.items() if count > 1)
        raise AuditError(f"Pages with several owners: {twice}. With none: {sorted(set(everything) - set(owners))}.")

    locks = Counter([cache.root])
    for node, pages in prefixes:
        locks[node] += 1
        if _path(node) != pages:
            raise AuditError(f"A request reads pages {pages} and has locked pages {_path(node)}.")
    for node in nodes:
        expected = locks[node] + sum(child.locks > 0 for child in node.children.values())
        if node.locks != expected:
            raise AuditError(f"The node of pages {node.pages} has {node.locks} locks and {expected} holders.")

    unlocked = {node for node in nodes if node.locks == 0}
    if unlocked != set(cache.unlocked) or cache.evictable != sum(len(node.pages) for node in unlocked):
        raise AuditError("The eviction list differs from the unlocked nodes.")


def _path(node: Node) -> list[int]:
    pages: list[int] = []
    while node.parent is not None:
        pages[:0] = node.pages
        node = node.parent
    return pages
