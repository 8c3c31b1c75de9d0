"""The prefix tree: a node for each full page, reached by the tokens of all the pages before it."""

from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field

from braid.batch import PAGE_TOKENS

Key = tuple[int, ...]


@dataclass(eq=False, slots=True)
class Node:
    parent: "Node | None"
    key: Key
    page: int
    num_holders: int = 0
    children: dict[Key, "Node"] = field(default_factory=dict)


def page_key(token_ids: list[int], index: int) -> Key:
    return tuple(token_ids[index * PAGE_TOKENS : (index + 1) * PAGE_TOKENS])


class PrefixTree:
    """A sequence holds its whole path and lets go of it from the far end. A node therefore comes after its children
    in `idle`, and the first one there is always a leaf."""

    def __init__(self) -> None:
        self.root = Node(None, (), -1)
        self.idle: OrderedDict[Node, None] = OrderedDict()

    def match(self, token_ids: list[int], limit: int) -> list[Node]:
        """The longest path within the first `limit` tokens."""
        path, node = [], self.root
        for index in range(limit // PAGE_TOKENS):
            if (child := node.children.get(page_key(token_ids, index))) is None:
                break
            path.append(node := child)
        return path

    def extend(self, path: list[Node], key: Key, page: int) -> Node:
        """Holds the next node of the path. It keeps its own page if it was there already."""
        parent = path[-1] if path else self.root
        node = parent.children.setdefault(key, Node(parent, key, page))
        self.hold([node])
        path.append(node)
        return node

    def hold(self, path: list[Node]) -> None:
        for node in path:
            node.num_holders += 1
            self.idle.pop(node, None)

    def release(self, path: list[Node]) -> None:
        for node in reversed(path):
            node.num_holders -= 1
            if not node.num_holders:
                self.idle[node] = None

    def evict(self) -> Node:
        """Removes the node that has been idle longest."""
        node, _ = self.idle.popitem(last=False)
        assert node.parent is not None and not node.children
        del node.parent.children[node.key]
        return node

    def __iter__(self) -> Iterator[Node]:
        stack = list(self.root.children.values())
        while stack:
            yield (node := stack.pop())
            stack.extend(node.children.values())
