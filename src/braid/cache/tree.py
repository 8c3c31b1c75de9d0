"""The prefix tree: a node for each full page, reached by the tokens of all the pages before it."""

from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field

from braid.cache.pool import Pools
from braid.core.batch import PAGE_TOKENS, Unit

Key = tuple[int | str, ...]


@dataclass(eq=False, slots=True)
class Node:
    parent: "Node | None"
    key: Key
    page: int
    num_holders: int = 0
    children: dict[Key, "Node"] = field(default_factory=dict)
    checkpoint: "Checkpoint | None" = None


@dataclass(eq=False, slots=True)
class Checkpoint:
    """What a hybrid model needs, besides the pages of the path, to go on from the end of a node."""

    node: Node
    window_pages: list[int]  # the last ones up to the node's
    slot: int


def page_key(token_ids: list[int], index: int, salt: str) -> Key:
    """A salt is part of the first page's key, so that only requests with the same one share anything."""
    tokens = token_ids[index * PAGE_TOKENS : (index + 1) * PAGE_TOKENS]
    return tuple(tokens) if index else (salt, *tokens)


class PrefixTree:
    """Checkpoints, and nodes that no sequence holds, are evicted in the order of their last use. A sequence holds its
    whole path and lets go of it from the far end, so the node that is due is always a leaf."""

    def __init__(self, pools: Pools, max_minor: int) -> None:
        self._pools, self._max_minor = pools, max_minor
        self._root = Node(None, (), -1)
        self.evictable: OrderedDict[Node | Checkpoint, None] = OrderedDict()
        self._minor: OrderedDict[Checkpoint, None] = OrderedDict()  # capped, so that they cannot flush the rest
        self.num_held = 0

    def match(self, token_ids: list[int], limit: int, salt: str) -> list[Node]:
        """The longest path within the first `limit` tokens."""
        path, node = [], self._root
        for index in range(limit // PAGE_TOKENS):
            if (child := node.children.get(page_key(token_ids, index, salt))) is None:
                break
            path.append(node := child)
        return path

    def extend(self, path: list[Node], key: Key, page: int) -> Node:
        """Holds the next node of the path, and takes over the page. A node that is there already keeps its own."""
        parent = path[-1] if path else self._root
        node = parent.children.setdefault(key, Node(parent, key, page))
        if node.page != page:
            self._pools.give(Unit.PAGE, [page])
        self.hold([node])
        path.append(node)
        return node

    def hold(self, path: list[Node]) -> None:
        for node in path:
            self.num_held += not node.num_holders
            node.num_holders += 1
            self.evictable.pop(node, None)

    def release(self, path: list[Node]) -> None:
        for node in reversed(path):
            node.num_holders -= 1
            if not node.num_holders:
                self.num_held -= 1
                self.evictable[node] = None

    def add_checkpoint(self, checkpoint: Checkpoint, is_major: bool) -> None:
        """Shares its units with their present holder."""
        self._pools.share(Unit.WINDOW_PAGE, checkpoint.window_pages)
        self._pools.share(Unit.SLOT, [checkpoint.slot])
        checkpoint.node.checkpoint = checkpoint
        self.evictable[checkpoint] = None
        if not is_major:
            self._minor[checkpoint] = None
            if len(self._minor) > self._max_minor:
                self.drop(next(iter(self._minor)))

    def use(self, checkpoint: Checkpoint) -> None:
        self.evictable.move_to_end(checkpoint)
        self._minor.pop(checkpoint, None)

    def drop(self, checkpoint: Checkpoint) -> None:
        """Does nothing to one that is gone already."""
        if checkpoint.node.checkpoint is checkpoint:
            checkpoint.node.checkpoint = None
            del self.evictable[checkpoint]
            self._minor.pop(checkpoint, None)
            self._pools.give(Unit.WINDOW_PAGE, checkpoint.window_pages)
            self._pools.give(Unit.SLOT, [checkpoint.slot])

    def make_room(self, num_bytes: int) -> bool:
        while self._pools.used_bytes + num_bytes > self._pools.budget:
            if not self.evictable:
                return False
            due = next(iter(self.evictable))
            if isinstance(due, Checkpoint):
                self.drop(due)
            else:
                assert due.parent is not None and not due.children
                if due.checkpoint:
                    self.drop(due.checkpoint)
                del due.parent.children[due.key], self.evictable[due]
                self._pools.give(Unit.PAGE, [due.page])
        return True

    def __iter__(self) -> Iterator[Node]:
        stack = list(self._root.children.values())
        while stack:
            yield (node := stack.pop())
            stack.extend(node.children.values())
