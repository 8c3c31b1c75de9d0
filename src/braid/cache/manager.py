from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass

from braid.batch import PAGE_TOKENS
from braid.cache.pool import Pool
from braid.cache.tree import Node, PrefixTree, page_key


def pages_for(num_tokens: int) -> int:
    return -(-num_tokens // PAGE_TOKENS)


@dataclass(eq=False, slots=True)
class Lease:
    """What one running sequence holds."""

    path: list[Node]  # shared, and never written again
    pages: list[int]  # those of the path, then the sequence's own
    num_committed: int  # tokens whose state is in the cache for good


class CacheManager:
    def __init__(self, num_pages: int, prefix_caching: bool) -> None:
        self.num_pages, self.prefix_caching = num_pages, prefix_caching
        self.clear()

    def clear(self) -> None:
        """Forgets everything, leases included."""
        self._pages, self._tree = Pool(), PrefixTree()

    @property
    def _num_held(self) -> int:
        return self._pages.num_used - len(self._tree.idle)

    @property
    def usage(self) -> float:
        """The share that running sequences hold. Cached prefixes give way to them, and do not count."""
        return self._num_held / self.num_pages

    def num_reusable(self, token_ids: list[int], limit: int) -> int:
        return len(self._tree.match(token_ids, limit)) * PAGE_TOKENS

    def admit(self, token_ids: list[int], limit: int) -> Lease | None:
        """Room for all these tokens, with the cached state of at most the first `limit`. None if there is no room."""
        path = self._tree.match(token_ids, limit)
        num_shared = sum(node.num_holders > 0 for node in path)
        if self._num_held + pages_for(len(token_ids)) - num_shared > self.num_pages:
            return None
        self._tree.hold(path)
        lease = Lease(path, [node.page for node in path], len(path) * PAGE_TOKENS)
        self.grow(lease, len(token_ids))
        return lease

    def grow(self, lease: Lease, num_tokens: int) -> bool:
        """Makes room for this many tokens in all, or changes nothing."""
        num_missing = pages_for(num_tokens) - len(lease.pages)
        if num_missing > 0 and self._num_held + num_missing > self.num_pages:
            return False
        for _ in range(num_missing):
            if self._pages.num_used == self.num_pages:
                self._pages.give(self._tree.evict().page)
            lease.pages.append(self._pages.take())
        return True

    def commit(self, lease: Lease, token_ids: list[int], num_tokens: int) -> None:
        """Notes that the state of the first `num_tokens` is computed, and shares the pages that this has filled."""
        lease.num_committed = num_tokens
        for index in range(len(lease.path), num_tokens // PAGE_TOKENS if self.prefix_caching else 0):
            node = self._tree.extend(lease.path, page_key(token_ids, index), lease.pages[index])
            if node.page != lease.pages[index]:  # another sequence computed the same page first
                self._pages.give(lease.pages[index])
                lease.pages[index] = node.page

    def release(self, lease: Lease) -> None:
        self._tree.release(lease.path)
        for page in reversed(lease.pages[len(lease.path) :]):
            self._pages.give(page)

    def check(self, leases: Collection[Lease]) -> None:
        """Asserts that every page has exactly one owner, given all the leases that are out."""
        nodes = list(self._tree)
        owned = [node.page for node in nodes] + [page for lease in leases for page in lease.pages[len(lease.path) :]]
        assert sorted(owned) == sorted(self._pages.used()) and all(page < self.num_pages for page in owned)
        holders = Counter(node for lease in leases for node in lease.path)
        assert all(node.num_holders == holders[node] for node in nodes)
        assert set(self._tree.idle) == set(nodes) - set(holders)
