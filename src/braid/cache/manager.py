"""A sequence's life in the cache: `admit`, then `prepare` and `commit` for each step, then `release`."""

from collections import Counter
from collections.abc import Iterable, Set

from braid.cache.footprint import Footprint, pages_for
from braid.cache.lease import Lease
from braid.cache.pool import Pools
from braid.cache.snapshots import plan_checkpoints
from braid.cache.tree import Checkpoint, Node, PrefixTree, page_key
from braid.core.batch import PAGE_TOKENS, Unit

_MINOR_SHARE = 0.25  # of the budget
_NUM_TRAILING = 2  # the next turn may spell the last tokens of a reply differently


class CacheManager:
    def __init__(self, footprint: Footprint, budget: int, prefix_caching: bool) -> None:
        self.footprint, self.budget, self.prefix_caching = footprint, budget, prefix_caching
        self.takes_checkpoints = prefix_caching and footprint.is_hybrid
        checkpoint_bytes = footprint.slot_bytes + pages_for(footprint.window) * footprint.window_page_bytes
        self._max_minor = int(budget * _MINOR_SHARE) // max(checkpoint_bytes, 1)
        self.clear()

    def clear(self) -> None:
        """Forgets everything, leases included."""
        self.pools = Pools(self.footprint.unit_bytes, self.budget)
        self._tree = PrefixTree(self.pools, self._max_minor)
        self.leases: set[Lease] = set()

    def evict_all(self) -> None:
        """Forgets whatever no running sequence holds."""
        self._tree.make_room(self.budget)

    @property
    def held_bytes(self) -> int:
        """What running sequences hold. The rest of the cache gives way to them."""
        pages, window_pages, slots = self._tree.num_held, 0, 0
        for lease in self.leases:
            pages += len(lease.pages) - len(lease.path)
            window_pages += len(lease.window_pages) - lease.first_window_page
            slots += len({lease.slot, *lease.saves.values()} - {-1})
        return self._bytes(pages, window_pages, slots)

    def _bytes(self, pages: int, window_pages: int, slots: int) -> int:
        footprint = self.footprint
        return pages * footprint.page_bytes + window_pages * footprint.window_page_bytes + slots * footprint.slot_bytes

    def _resumable(self, path: list[Node]) -> list[Node]:
        depth = len(path)
        while self.footprint.is_hybrid and depth and not path[depth - 1].checkpoint:
            depth -= 1
        return path[:depth]

    def num_reusable(self, token_ids: list[int], limit: int, salt: str) -> int:
        return len(self._resumable(self._tree.match(token_ids, limit, salt))) * PAGE_TOKENS

    def admit(self, token_ids: list[int], limit: int, chunk: int, turn_ends: Set[int], salt: str) -> Lease | None:
        """Room for these tokens, in steps of `chunk`, with the cached state of at most the first `limit`."""
        matched = self._tree.match(token_ids, limit, salt)
        path = self._resumable(matched)
        num_cached, checkpoint = len(path) * PAGE_TOKENS, path[-1].checkpoint if path else None
        needed = self.footprint.sequence_bytes(
            len(token_ids), min(chunk, len(token_ids) - num_cached), 2 if path else 1
        )
        needed -= self._bytes(sum(node.num_holders > 0 for node in path), 0, 0)
        if self.held_bytes + needed > self.budget:
            return None
        self._tree.hold(path)
        lease = Lease(
            path, [node.page for node in path], num_cached, salt, num_saved=num_cached, decode_start=len(token_ids)
        )
        self.leases.add(lease)
        if checkpoint:
            self._resume(lease, checkpoint)
        if self.takes_checkpoints:
            lease.wanted = plan_checkpoints(token_ids, num_cached, len(matched) * PAGE_TOKENS, turn_ends)
        num_missing = pages_for(len(token_ids)) - len(path)
        self._tree.make_room(self._bytes(num_missing, 0, 0))
        lease.pages += self._take(Unit.PAGE, num_missing)
        return lease

    def _resume(self, lease: Lease, checkpoint: Checkpoint) -> None:
        self._tree.use(checkpoint)
        self.pools.share(Unit.WINDOW_PAGE, checkpoint.window_pages)
        self.pools.share(Unit.SLOT, [checkpoint.slot])
        lease.slot = checkpoint.slot
        if self.footprint.window:
            lease.first_window_page = len(lease.path) - len(checkpoint.window_pages)
            lease.window_pages = [-1] * lease.first_window_page + checkpoint.window_pages
        for other in self.leases:  # it has proved its worth, so the reply that left it may no longer drop it
            other.trailing = [each for each in other.trailing if each is not checkpoint]

    def _take(self, kind: Unit, count: int) -> list[int]:
        return [self.pools.take(kind) for _ in range(count)]

    def prepare(self, lease: Lease, num_sure: int, num_drafts: int = 0) -> bool:
        """Makes room for a step up to `num_sure` tokens, and for its drafts. False if even eviction cannot."""
        footprint, stop, lease.num_sure = self.footprint, num_sure + num_drafts, num_sure
        num_pages = max(pages_for(stop) - len(lease.pages), 0)
        num_window_pages = max(pages_for(stop) - len(lease.window_pages), 0) if footprint.window else 0
        needs_slot = bool(footprint.slot_bytes) and (lease.slot < 0 or self.pools.is_shared(Unit.SLOT, lease.slot))
        if num_pages or num_window_pages or needs_slot:
            if not self._tree.make_room(self._bytes(num_pages, num_window_pages, needs_slot)):
                return False
            lease.pages += self._take(Unit.PAGE, num_pages)
            lease.window_pages += self._take(Unit.WINDOW_PAGE, num_window_pages)
        if footprint.slot_bytes:
            lease.saves = {num_sure: self.pools.take(Unit.SLOT) if needs_slot else lease.slot}
            passed = [
                position
                for position in _page_ends(lease.num_committed, stop)
                if position != num_sure and self._wants(lease, position)
            ]
            for position in sorted(
                passed, key=lambda position: (lease.wanted.get(position, True), position), reverse=True
            ):
                # Checkpoints are optional, so they leave the other sequences room to take their step.
                reserved = (len(self.leases) - 1) * self._bytes(1, 1, 1)
                if self.held_bytes + reserved + footprint.slot_bytes <= self.budget:
                    self._tree.make_room(footprint.slot_bytes)
                    lease.saves[position] = self.pools.take(Unit.SLOT)
        return True

    def _wants(self, lease: Lease, position: int) -> bool:
        return self.takes_checkpoints and (position in lease.wanted or position >= lease.decode_start)

    def commit(self, lease: Lease, token_ids: list[int], num_tokens: int) -> None:
        """Notes that the state of the first `num_tokens` is computed, and shares what this has completed.
        Drafts after them are forgotten."""
        for position in _page_ends(lease.num_committed, num_tokens) if self.prefix_caching else ():
            index = len(lease.path)
            lease.pages[index] = self._tree.extend(
                lease.path, page_key(token_ids, index, lease.salt), lease.pages[index]
            ).page
            if self._wants(lease, position) and (position in lease.saves or not self.footprint.slot_bytes):
                self._leave_checkpoint(lease, position)
        lease.num_committed = num_tokens
        if self.footprint.slot_bytes:
            slot, lease.num_saved = lease.saves[lease.num_sure], lease.num_sure
            self.pools.give(Unit.SLOT, {lease.slot, *lease.saves.values()} - {slot})
            lease.slot, lease.saves = slot, {}
        if self.footprint.window:
            behind = range(lease.first_window_page, self.footprint.first_window_page(num_tokens))
            self.pools.give(Unit.WINDOW_PAGE, lease.window_pages[behind.start : behind.stop])
            lease.window_pages[behind.start : behind.stop] = [-1] * len(behind)
            lease.first_window_page = behind.stop

    def _leave_checkpoint(self, lease: Lease, position: int) -> None:
        """At the end of the path."""
        if (node := lease.path[-1]).checkpoint:
            return self._tree.use(node.checkpoint)
        window_pages = lease.window_pages[self.footprint.first_window_page(position) : len(lease.path)]
        checkpoint = Checkpoint(node, window_pages, lease.saves.get(position, -1))
        self._tree.add_checkpoint(checkpoint, lease.wanted.get(position, True))
        if position not in lease.wanted:
            lease.trailing.append(checkpoint)
            if len(lease.trailing) > _NUM_TRAILING:
                self._tree.drop(lease.trailing.pop(0))

    def release(self, lease: Lease) -> None:
        self.leases.remove(lease)
        self._tree.release(lease.path)
        for kind, units in _own_units(lease):
            self.pools.give(kind, units)

    def check(self) -> None:
        """Asserts that every count of holders is right, so that nothing has leaked or is freed while in use."""
        nodes = list(self._tree)
        checkpoints = [node.checkpoint for node in nodes if node.checkpoint]
        holdings = [(Unit.PAGE, [node.page for node in nodes]), (Unit.SLOT, [each.slot for each in checkpoints])]
        holdings += [(Unit.WINDOW_PAGE, each.window_pages) for each in checkpoints]
        holdings += [(kind, list(units)) for lease in self.leases for kind, units in _own_units(lease)]
        counts = Counter((kind, unit) for kind, units in holdings for unit in units if unit >= 0)
        assert counts == {(kind, unit): count for kind in Unit for unit, count in self.pools.counts(kind).items()}
        assert self.pools.used_bytes == self._bytes(*(len(self.pools.counts(kind)) for kind in Unit)) <= self.budget
        holders = Counter(node for lease in self.leases for node in lease.path)
        assert all(node.num_holders == holders[node] for node in nodes) and self._tree.num_held == len(holders)
        assert set(self._tree.evictable) == {*nodes, *checkpoints} - set(holders)


def _page_ends(start: int, stop: int) -> range:
    """Those after `start`, up to and including `stop`."""
    return range(start // PAGE_TOKENS * PAGE_TOKENS + PAGE_TOKENS, stop + 1, PAGE_TOKENS)


def _own_units(lease: Lease) -> list[tuple[Unit, Iterable[int]]]:
    return [
        (Unit.PAGE, reversed(lease.pages[len(lease.path) :])),
        (Unit.WINDOW_PAGE, lease.window_pages[lease.first_window_page :]),
        (Unit.SLOT, {lease.slot, *lease.saves.values()}),
    ]
