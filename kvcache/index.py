"""A radix tree over runs of pages, matched by comparing tokens exactly and evicted from the leaves."""

from array import array
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from typing import Protocol

import numpy as np

from kvcache.fence import Fence
from kvcache.key import Key
from kvcache.ledger import PAGE_ID, Pages, Run

_PAGE = array("i", [0])  # multiplied, it gives a run to fill


class Node:
    """A run of pages. Only its first page can have a mark, so the rest compare by tokens alone."""

    __slots__ = (
        "children", "dead", "label", "load", "pages", "parent", "pins", "size", "start", "tokens", "twins", "users"
    )  # fmt: skip

    def __init__(self, parent: "Node | None", label: Hashable, start: int, tokens: bytearray, pages: Run):
        self.parent = parent
        self.label = label
        self.start = start
        self.tokens = tokens
        self.pages = pages
        self.size = len(pages)
        self.children: dict[Hashable, Node] = {}
        self.pins = 0  # pins at or below this node
        self.users = 0  # those of them that are live and have `pages` in their page table
        # Two sequences can compute the same pages at once. The later keeps its own copy here, because
        # its page table must not change.
        self.twins: dict[Pin, Run] = {}
        self.dead = False  # cut from the tree, and alive only for its pins
        self.load: Fence | None = None  # while its pages are loading: whoever uses them must depend on this
        if parent is not None:
            parent.children[label] = self

    def path(self) -> list["Node"]:
        """The nodes from below the root down to this one."""
        nodes, node = [], self
        while node.parent is not None:
            nodes.append(node)
            node = node.parent
        return nodes[::-1]

    @staticmethod
    def pages_of(path: list["Node"]) -> Pages:
        return np.frombuffer(b"".join([node.pages for node in path]), PAGE_ID)


class IdleListener(Protocol):
    def on_idle(self, node: Node) -> None:
        """The node has become evictable."""

    def on_taken(self, node: Node) -> None:
        """It no longer is."""


class Pin:
    """Keeps the path to `node` from eviction. It is live until its sequence is released."""

    __slots__ = ("live", "node")

    def __init__(self, node: Node) -> None:
        self.node = node
        self.live = True


class PrefixIndex:
    """Owns the pages that are published to it, until it hands them to `release`."""

    def __init__(self, release: Callable[[Run], None]) -> None:
        self.root = _new_root()
        self.num_evictable = 0
        self.num_loads = 0
        self.listener: IdleListener | None = None
        self._release = release
        # Unpinning goes from leaf to root, so a node comes after all its descendants and the first is a leaf.
        self._lru: OrderedDict[Node, None] = OrderedDict()

    def find(self, key: Key, limit: int, node: Node | None = None) -> tuple[Node, int]:
        """The last node and the length in pages of the longest match, which may end inside that node."""
        node = node or self.root
        depth = node.start + node.size
        while depth < limit and node.children and (child := node.children.get(key.label(depth))) is not None:
            node = child
            stop = depth + node.size
            reach = key.next_mark(depth, limit) if key.extras else limit
            if stop > reach or not key.data.startswith(node.tokens, depth * key.page_bytes):
                return node, depth + _num_shared(node, key, min(stop, reach) - depth)
            depth = stop
        return node, depth

    def pin(self, key: Key, node: Node, depth: int) -> tuple[Pin, Run, int]:
        """Pin what `find` returned. Also gives its page ids, and counts those that had no user."""
        if depth < node.start + node.size:
            node = self._split(key, node, depth)
        pin, table, num_new = Pin(node), _PAGE * depth, 0
        while (parent := node.parent) is not None:
            if not node.users:
                num_new += node.size
            if not node.pins:
                self._take(node)
            node.users += 1
            node.pins += 1
            table[node.start : depth] = node.pages
            node, depth = parent, node.start
        return pin, table, num_new

    def retire(self, pin: Pin) -> int:
        """The pin is no longer live, though it still pins. Counts the pages that are left with no user."""
        pin.live = False
        node, num_unused = pin.node, 0
        while (parent := node.parent) is not None:
            if pin in node.twins:
                num_unused += node.size
            else:
                node.users -= 1
                if not node.users:
                    num_unused += node.size
            node = parent
        return num_unused

    def unpin(self, pin: Pin) -> None:
        node = pin.node
        while (parent := node.parent) is not None:
            node.pins -= 1
            if pin in node.twins:
                self._release(node.twins.pop(pin))
            if node.pins:
                if node.twins:
                    self._promote_twin(node)
            elif node.dead:
                self._release(node.pages)
            else:
                self._lru[node] = None
                self.num_evictable += node.size
                if self.listener is not None:
                    self.listener.on_idle(node)
            node = parent

    def publish(self, pin: Pin, key: Key, table: Run, stop: int, load: Fence | None = None) -> None:
        """Take over a table's pages, from where the pin ends up to `stop`. The pin then ends there."""
        node = pin.node
        depth = node.start + node.size
        if key.label(depth) in node.children:
            node, depth = self._add_twins(pin, key, table, stop)
        while depth < stop:
            end = key.next_mark(depth, stop) if key.extras else stop
            if node.pins == 1 and not node.children and depth not in key.marks and load is None:
                # Growing our own leaf keeps the path short, however many turns or steps there are.
                node.tokens[(depth - node.start) * key.page_bytes :] = key.span(depth, end)
                node.pages += table[depth:end]
                node.size = end - node.start
            else:
                node = Node(node, key.label(depth), depth, key.span(depth, end), table[depth:end])
                node.pins, node.users, node.load = 1, 1 if pin.live else 0, load
            depth = end
        pin.node = node
        if load is not None:
            self.num_loads += 1

    def loading(self, node: Node) -> list[Node]:
        """The nodes down to this one whose pages are still loading."""
        return [above for above in node.path() if above.load is not None] if self.num_loads else []

    def end_load(self, node: Node, load: Fence) -> None:
        """`node` is the last that `load` was published with. A failed load is a miss, with all that follows it."""
        nodes = [above for above in node.path() if above.load is load]
        self.num_loads -= 1
        for loaded in nodes:
            loaded.load = None
        if load.failed and not nodes[0].dead:
            self._cut(nodes[0])

    def evict(self, num_pages: int, page_bytes: int) -> None:
        """Release `num_pages`, from the ends of the least recently used leaves."""
        evicted = _PAGE * num_pages  # filled from its end, so that a leaf's pages follow its parent's
        while num_pages > 0:
            leaf = next(iter(self._lru))
            if (num_kept := leaf.size - num_pages) > 0:
                evicted[:num_pages] = leaf.pages[num_kept:]
                del leaf.pages[num_kept:], leaf.tokens[-num_pages * page_bytes :]
                leaf.size = num_kept
                self.num_evictable -= num_pages
                break
            evicted[-num_kept:num_pages] = leaf.pages
            self._detach(leaf)
            self._take(leaf)
            num_pages = -num_kept
        self._release(evicted)

    def num_unpinned(self, node: Node, depth: int) -> int:
        """How many evictable pages pinning this match would take."""
        count = 0
        while (parent := node.parent) is not None and not node.pins:
            count += depth - node.start
            node, depth = parent, node.start
        return count

    def num_unused(self, node: Node, depth: int) -> int:
        """How many pages of this match have no live user."""
        return sum(min(above.size, depth - above.start) for above in node.path() if not above.users)

    def evictable(self, node: Node, depth: int) -> Iterator[Run]:
        """Runs in the order of eviction, leaving out this match."""
        spared = set(node.path())
        for victim in self._lru:
            yield victim.pages[depth - victim.start :] if victim in spared else victim.pages

    def drop(self, key: Key, page: int) -> None:
        """Never again match this page of `key`, or anything that follows it."""
        if page >= key.num_pages:
            return
        node, depth = self.find(key, page + 1)
        if depth > page:
            pin = self.pin(key, node, page)[0]
            self._cut(node)
            self.retire(pin)
            self.unpin(pin)

    def clear(self) -> None:
        """Never again match anything published so far, or anything published through a present pin."""
        self._cut(self.root)
        self.root = _new_root()

    def _add_twins(self, pin: Pin, key: Key, table: Run, stop: int) -> tuple[Node, int]:
        """Pin what others have published since the pin was taken. Gives where that ends."""
        node, depth = self.find(key, stop, pin.node)
        node = twin = self._split(key, node, depth)
        while twin is not pin.node and twin.parent is not None:
            if not twin.pins:
                self._take(twin)
            twin.pins += 1
            twin.twins[pin] = table[twin.start : twin.start + twin.size]
            self._promote_twin(twin)
            twin = twin.parent
        return node, depth

    def _take(self, node: Node) -> None:
        self._lru.pop(node, None)  # the head of a split was never there, though its pages were counted
        self.num_evictable -= node.size
        if self.listener is not None:
            self.listener.on_taken(node)

    def _promote_twin(self, node: Node) -> None:
        """When every pin has a copy of its own, the node's pages are a spare that nobody can evict."""
        if node.pins == len(node.twins):
            pin = next(iter(node.twins))
            self._release(node.pages)
            node.pages = node.twins.pop(pin)
            node.users = int(pin.live)

    def _split(self, key: Key, node: Node, depth: int) -> Node:
        """The node that ends at `depth`, which the caller pins. `node` keeps the rest, since pins name it."""
        size = depth - node.start
        if size == node.size or node.parent is None:
            return node
        if size == 0:
            return node.parent
        cut, lookahead = size * key.page_bytes, key.lookahead_bytes
        if 2 * size > node.size:  # only the shorter side's tokens are copied
            tokens, node.tokens = node.tokens, node.tokens[cut:]
            del tokens[cut + lookahead :]
        else:
            tokens = node.tokens[: cut + lookahead]
            del node.tokens[:cut]
        head = Node(node.parent, node.label, node.start, tokens, node.pages[:size])
        head.pins, head.users, head.load = node.pins, node.users, node.load
        head.twins = {pin: pages[:size] for pin, pages in node.twins.items()}
        node.twins = {pin: pages[size:] for pin, pages in node.twins.items()}
        node.parent, node.start, node.pages, node.size = head, depth, node.pages[size:], node.size - size
        node.label = bytes(node.tokens[: key.page_bytes + lookahead])
        head.children[node.label] = node
        return head

    def _cut(self, top: Node) -> None:
        nodes = [top]
        while nodes:
            node = nodes.pop()
            nodes += node.children.values()
            self._detach(node)
            if not node.pins and node.parent is not None:
                self._take(node)
                self._release(node.pages)

    def _detach(self, node: Node) -> None:
        node.dead = True
        if node.parent is not None:
            del node.parent.children[node.label]


def _new_root() -> Node:
    return Node(None, None, 0, bytearray(), array("i"))


def _num_shared(node: Node, key: Key, limit: int) -> int:
    """How many of the node's first `limit` pages `key` shares, given that it shares the first."""
    size, offset = key.page_bytes, node.start * key.page_bytes
    low, high, middle = 1, limit, limit
    with memoryview(node.tokens) as tokens:
        while low < high:
            if key.data.startswith(tokens[low * size : middle * size + key.lookahead_bytes], offset + low * size):
                low = middle
            else:
                high = middle - 1
            middle = (low + high + 1) // 2
    return low
