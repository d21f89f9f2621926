"""The cache's rules a page at a time, in dictionaries and lists. It shares no code with the cache.

It does not choose page ids: it is told which ones the cache handed out, and objects unless they were free.
"""

from dataclasses import dataclass, field


@dataclass(eq=False)
class Op:
    """An asynchronous operation. `ok` is None while it is pending."""

    ok: bool | None = None


@dataclass(eq=False)
class Block:
    """A published page. A request that pins it has this page in its table, or a duplicate of its own."""

    name: tuple
    depth: int
    page: int
    first: tuple  # the name of the prefix's first page
    pins: list = field(default_factory=list)
    dead: bool = False


@dataclass(eq=False)
class Request:
    tokens: list
    namespace: str
    extras: list
    epoch: int
    pages: list = field(default_factory=list)
    blocks: list = field(default_factory=list)
    commits: list = field(default_factory=list)  # (op, pages to publish, pages touched)
    reserved: int = 0
    fixed: int = 0  # pages that are matched or committed
    failed: bool = False
    last_use: Op | None = None  # None until it is released


class Model:
    def __init__(self, num_pages, page_size, lookahead):
        self.size, self.lookahead = page_size, lookahead
        self.free = set(range(1, num_pages + 1))
        self.disowned = set()  # nobody's, but free only once they have no hold
        self.holds = []  # (op, pages)
        self.blocks = {}  # by name
        self.lru = []  # the unpinned blocks, oldest first
        self.requests = []
        self.epoch = 0

    def pages_for(self, num_tokens):
        return -(-num_tokens // self.size)

    def name(self, req, depth):
        seen = (depth + 1) * self.size + self.lookahead
        return req.epoch, req.namespace, tuple(req.tokens[:seen]), tuple(e for e in sorted(req.extras) if e[0] < seen)

    def match(self, req, max_cached=None):
        limit = len(req.tokens) - 1 if max_cached is None else min(len(req.tokens) - 1, max_cached)
        hits = []
        while len(hits) < limit // self.size and (block := self.blocks.get(self.name(req, len(hits)))):
            hits.append(block)
        return hits

    def available(self, hits=()):
        return len(self.free) + sum(b not in hits and not self._has_hold(b.page) for b in self.lru)

    def coming_back(self, hits=()):
        """What a refused request can expect as operations stop, which includes cached pages that have a hold."""
        return self.counts()[3] + sum(b not in hits and self._has_hold(b.page) for b in self.lru)

    def counts(self):
        held = {page for req in self.requests if req.last_use is None for page in req.pages}
        draining = self.disowned.union(*(req.pages for req in self.requests)) - held
        return len(self.free), len(self.lru), len(held), len(draining)

    def admit(self, req, hits):
        self.requests.append(req)
        req.pages, req.fixed = [block.page for block in hits], len(hits)
        for block in hits:
            self._pin(req, block)

    def allocate(self, pages):
        while len(self.free) < len(pages):
            self._kill(self.lru[0])
        assert len(set(pages)) == len(pages) and self.free >= set(pages), f"{pages} are not all in {self.free}"
        self.free -= set(pages)

    def shortest(self, req):
        """The least that a request can be truncated to: whatever names its fixed pages stays."""
        seen = req.fixed * self.size + self.lookahead if req.fixed else 0
        return max([seen, *(start + length for start, length, _ in req.extras if start < seen)])

    def truncate(self, req, length, op):
        if length < req.reserved:
            keep = self.pages_for(length)
            for busy in [op, *(commit for commit, _, touched in req.commits if touched > keep)]:
                self.holds.append((busy or Op(True), req.pages[keep:]))
            self._disown(req, keep)
            req.reserved = length
            if op and length % self.size:
                req.commits.append((op, 0, keep))
        del req.tokens[length:]
        req.extras = [(start, min(n, length - start), digest) for start, n, digest in req.extras if start < length]

    def commit(self, req, length, op):
        whole = max(min(length, len(req.tokens) - self.lookahead), 0) // self.size
        req.fixed = max(req.fixed, whole)
        req.commits.append((op, whole, self.pages_for(length)))

    def discard(self, req):
        req.failed = True
        if req.blocks:
            first = (self.epoch, *req.blocks[0].name[1:])
            for block in [block for block in self.blocks.values() if block.first == first]:
                self._kill(block)

    def invalidate(self):
        self.epoch += 1
        for block in list(self.blocks.values()):
            self._kill(block)

    def settle(self):
        """Act on every operation that has stopped."""
        for req in list(self.requests):
            while req.commits and req.commits[0][0].ok is not None:
                op, whole, _ = req.commits.pop(0)
                req.failed |= not op.ok
                if not (req.failed or req.epoch != self.epoch or any(block.dead for block in req.blocks)):
                    self._publish(req, whole)
            if req.last_use and req.last_use.ok is not None:
                self._disown(req, max([len(req.blocks), *(touched for _, _, touched in req.commits)]))
                if not req.commits:
                    self._unpin(req)
        for page in list(self.disowned):
            self._give_up(page)

    def _publish(self, req, num_pages):
        for depth in range(len(req.blocks), num_pages):
            name = self.name(req, depth)
            self._pin(req, self.blocks.setdefault(name, Block(name, depth, req.pages[depth], self.name(req, 0))))

    def _pin(self, req, block):
        if block in self.lru:
            self.lru.remove(block)
        block.pins.append(req)
        req.blocks.append(block)
        self._drop_spare(block)

    def _unpin(self, req):
        self.requests.remove(req)
        for block in reversed(req.blocks):  # the tail first, so that a prefix outlives its suffix
            block.pins.remove(req)
            if req.pages[block.depth] != block.page:
                self._give_up(req.pages[block.depth])
            if block.pins:
                self._drop_spare(block)
            elif block.dead:
                self._give_up(block.page)
            else:
                self.lru.append(block)

    def _drop_spare(self, block):
        copies = [req.pages[block.depth] for req in block.pins]
        if block.page not in copies:
            self._give_up(block.page)
            block.page = copies[0]

    def _kill(self, block):
        block.dead = True
        del self.blocks[block.name]
        if not block.pins:
            self.lru.remove(block)
            self._give_up(block.page)

    def _disown(self, req, keep):
        for page in req.pages[keep:]:
            self._give_up(page)
        del req.pages[keep:]

    def _give_up(self, page):
        self.disowned.discard(page)
        (self.disowned if self._has_hold(page) else self.free).add(page)

    def _has_hold(self, page):
        return any(op.ok is None and page in pages for op, pages in self.holds)
