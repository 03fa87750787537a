"""Checks that every page has one owner. It visits the whole pool, so it is for tests and debugging."""

from collections import Counter
from collections.abc import Iterable, Sequence

from banyan.cache.entry_cache import Entry, EntryCache, pages_of
from banyan.cache.page_pool import PagePool
from banyan.cache.prefix_cache import PrefixCache
from banyan.cache.radix_cache import Node, RadixCache


class AuditError(Exception):
    """The accounts of pages or locks do not balance."""


def audit(
    cache: PrefixCache,
    private_pages: Iterable[int],
    prefixes: Iterable[tuple[Node, list[int]]],
    held_entries: Sequence[list[Entry]],
    other_pages: Iterable[int] = (),
) -> None:
    """Takes what requests hold: full attention's pages outside the tree, each lock with its holder's pages, and each
    group's entries, once for each holder. `other_pages` are those of a further tenant of the pool."""
    tree_pages = [page for node in cache.tree.nodes() for page in node.pages]
    full_pages = [*private_pages, *tree_pages]
    owned = [*cache.in_pool(full_pages), *other_pages]
    for group, held in zip(cache.groups, held_entries, strict=True):
        owned += pages_of(_audit_entries(group, held, set(tree_pages)))
    _audit_pool(cache.pool, owned)
    if not cache.has_full_layers:
        _audit_pool(cache.tree.pool, full_pages)
    if not len(full_pages) == cache.tree.used <= cache.tree.limit:
        raise AuditError(f"Full attention holds {len(full_pages)} pages, and has counted {cache.tree.used}.")
    _audit_locks(cache.tree, prefixes)
    _audit_awaited(cache.tree, cache.awaited.nodes())


def _audit_pool(pool: PagePool, owned: list[int]) -> None:
    pages = [*pool.free, *pool.outgoing, *owned]
    everything = range(1, pool.num_pages + 1)
    if sorted(pages) != list(everything):
        owners = Counter(pages)
        twice = sorted(page for page, count in owners.items() if count > 1)
        raise AuditError(f"Pages with several owners: {twice}. With none: {sorted(set(everything) - set(owners))}.")


def _audit_entries(group: EntryCache, held: list[Entry], tree_pages: set[int]) -> list[Entry]:
    """Returns each of the group's entries once."""
    holders = Counter(held)
    entries = list({*holders, *group.idle, *group.spared})
    if len(entries) != group.used or any(entry.holders != holders[entry] for entry in entries):
        raise AuditError("The counts of a group's holders differ from what the requests hold.")
    if group.used > group.limit or any(entry.holders for entry in (*group.idle, *group.spared)):
        raise AuditError("A group exceeds its ceiling, or would evict an entry that is held.")
    attached = {entry.tree_page: entry for entry in entries if entry.tree_page is not None}
    if attached != group.attached or attached.keys() - tree_pages:
        raise AuditError("A group's entry hangs on a page that is not in the tree.")
    return entries


def _audit_locks(tree: RadixCache, prefixes: Iterable[tuple[Node, list[int]]]) -> None:
    locks = Counter([tree.root])
    for node, pages in prefixes:
        locks[node] += 1
        *_, locked = node.text()
        if locked != pages:
            raise AuditError(f"A request reads pages {pages} and has locked pages {locked}.")
    nodes = tree.nodes()
    for node in nodes:
        expected = locks[node] + sum(child.locks > 0 for child in node.children.values())
        if node.locks != expected:
            raise AuditError(f"The node of pages {node.pages} has {node.locks} locks and {expected} holders.")
    unlocked = {node for node in nodes if node.locks == 0}
    listed = {node for node in unlocked if not node.awaited}
    if listed != set(tree.unlocked) or tree.evictable_pages != sum(len(node.pages) for node in unlocked):
        raise AuditError("The eviction list differs from the unlocked nodes.")


def _audit_awaited(tree: RadixCache, ends: list[Node]) -> None:
    counts = Counter(ends)
    nodes = tree.nodes()
    if counts.keys() - nodes:
        raise AuditError("An awaited prefix has left the tree.")
    for node in nodes:
        expected = counts[node] + sum(child.awaited > 0 for child in node.children.values())
        if node.awaited != expected:
            raise AuditError(f"The node of pages {node.pages} counts {node.awaited} awaited prefixes of {expected}.")
