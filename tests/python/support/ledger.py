"""The page accounting of docs/cache.md, with Python objects for pages and no daemon.

Which prefix pages an eviction takes is the daemon's choice. So after one the ledger marks all that
it could have taken as in doubt, and gives bounds where it would have given a number. The spill
tiers are taken to have room for every prefix.
"""

from collections import defaultdict
from dataclasses import dataclass, field, replace


@dataclass(eq=False)
class Page:
    in_tree: bool = False
    in_doubt: bool = False  # whether it really is in the tree


@dataclass(eq=False)
class Trace:
    """The page that last had some keys which offloaded sequences want back."""

    page: Page


@dataclass(eq=False)
class Account:
    """A sequence. Lists have an entry for each group of layers."""

    salt: str
    name: str | None
    ids: list[int]  # of all its tokens, computed or only planned
    known: int  # the daemon has been told so many
    tables: list[dict[int, Page]]
    firsts: list[int]  # the pages before these have slid out
    length: int = 0
    reserved: int = 0
    offered: int = 0  # pages, to the tree
    offloaded: bool = False
    traces: dict[tuple[int, int], Trace] = field(default_factory=dict)  # by group and page
    in_step: bool = False
    displaced: dict[int, Page] = field(default_factory=dict)  # by group, while a step has a copy


class Ledger:
    def __init__(self, windows, page_size, rollback, ranks=1):
        """`ranks` is for a cache that is sharded by context."""
        self.windows, self.size, self.rollback, self.ranks = windows, page_size, rollback, ranks
        self.groups = range(len(windows))
        self.accounts = []
        self.tree = defaultdict(list)  # (group, salt, ids): the pages that it may hold there
        self.ever_cached = set()  # of those keys; each has a page or a spilled copy

    # Counts

    def is_on(self, rank, index):
        """Whether a sequence's page is on that rank. None stands for any."""
        return rank in (None, index % self.ranks)

    def held(self, group, accounts=None, rank=None):
        accounts = self.accounts if accounts is None else accounts
        pages = [entry for account in accounts for entry in account.tables[group].items()]
        pages += [
            (a.length // self.size, a.displaced[group]) for a in accounts if group in a.displaced
        ]
        return {page for index, page in pages if self.is_on(rank, index)}

    def used(self, accounts=None):
        return sum(len(self.held(group, accounts)) for group in self.groups)

    def unused_prefixes(self):
        held = set().union(*map(self.held, self.groups))
        return [page for pages in self.tree.values() for page in pages if page not in held]

    def evictable(self):
        unused = self.unused_prefixes()
        return range(sum(not page.in_doubt for page in unused), len(unused) + 1)

    def pages_for(self, tokens):
        return -(-tokens // self.size)

    def first_needed(self, group, length):
        window = self.windows[group]
        return max(length - window + 1, 0) // self.size if window else 0

    def first_kept(self, group, length):
        return self.first_needed(group, length - max(self.rollback, 1))

    # The prefix tree

    def slot(self, account, group, index):
        return group, account.salt, tuple(account.ids[: (index + 1) * self.size])

    def offer(self, account):
        whole = 0 if account.offloaded else min(account.length, account.known) // self.size
        for index in range(account.offered, whole):
            for group, table in enumerate(account.tables):
                if index in table:
                    page, rivals = table[index], self.tree[self.slot(account, group, index)]
                    self.ever_cached.add(self.slot(account, group, index))
                    if page not in rivals and all(rival.in_doubt for rival in rivals):
                        page.in_tree, page.in_doubt = True, bool(rivals)
                        rivals.append(page)
        account.offered = whole

    def may_have_evicted(self, none_left, stepping=()):
        unused = set(self.unused_prefixes())
        for page in unused:
            page.in_doubt = True
        if none_left:
            unused -= {trace.page for a in stepping for trace in self.usable_traces(a).values()}
            for pages in self.tree.values():
                pages[:] = [page for page in pages if page not in unused]

    def is_resident(self, slot):
        return any(not page.in_doubt for page in self.tree.get(slot, ()))

    def may_have_restored(self, account, length):
        for group in self.groups:
            for index in range(length // self.size):
                slot = self.slot(account, group, index)
                if slot in self.ever_cached and not self.is_resident(slot):
                    self.tree[slot].append(Page(in_tree=True, in_doubt=True))

    def match(self, account, counting_spilled):
        """The tokens that a new sequence finds cached."""

        def present(group, index):
            slot = self.slot(account, group, index)
            return slot in self.ever_cached if counting_spilled else self.is_resident(slot)

        for depth in range(max(account.known - 1, 0) // self.size, 0, -1):
            length = depth * self.size
            needed = ((g, range(self.first_needed(g, length), depth)) for g in self.groups)
            if all(present(group, index) for group, indices in needed for index in indices):
                return length
        return 0

    def adopt(self, account, length):
        """Gives it the tree's pages for a match. False, doing nothing, if those are in doubt."""
        depth, tables = length // self.size, [{} for _ in self.groups]
        for group, table in enumerate(tables):
            for index in reversed(range(self.first_kept(group, length), depth)):
                pages = self.tree.get(self.slot(account, group, index))
                if not pages:
                    break
                if any(page.in_doubt for page in pages):
                    return False
                table[index] = pages[0]
        account.tables, account.firsts = tables, [min(table, default=depth) for table in tables]
        account.length, account.offered = length, depth
        self.accounts.append(account)
        return True

    # Sequences

    def blank(self, ids, salt, name):
        tables = [{} for _ in self.groups]
        return Account(salt, name, list(ids), len(ids), tables, [0] * len(tables))

    def copy(self, source, name):
        """What a fork of it is."""
        end = self.pages_for(source.length)
        tables = [{i: page for i, page in table.items() if i < end} for table in source.tables]
        for group, page in source.displaced.items():
            tables[group][end - 1] = page
        own = {"ids": list(source.ids), "tables": tables, "firsts": list(source.firsts)}
        return replace(source, name=name, reserved=0, in_step=False, displaced={}, **own)

    def forget_ids(self, account, start):
        account.known = min(account.known, start)
        account.offered = min(account.offered, start // self.size)

    def can_truncate(self, account, length):
        needed = (self.first_needed(group, length) for group in self.groups)
        return length == 0 or all(a <= b for a, b in zip(account.firsts, needed, strict=True))

    def truncate(self, account, length, keep_ids):
        account.reserved, account.offered = 0, min(account.offered, length // self.size)
        if not keep_ids:
            self.forget_ids(account, length)
            account.ids = account.ids[:length]
        self.settle(account, length)

    def traces(self):
        return {t.page: t for a in self.accounts if a.offloaded for t in a.traces.values()}

    def usable_traces(self, account):
        full = account.length // self.size if account.offloaded else 0
        return {(g, index): t for (g, index), t in account.traces.items() if index < full}

    def offload(self, account):
        if not account.offloaded:
            traces = self.traces()
            account.traces = {
                (group, index): traces.get(page) or Trace(page)
                for group, table in enumerate(account.tables)
                for index, page in table.items()
                if index < account.length // self.size
            }
        account.tables = [{} for _ in self.groups]
        account.offloaded, account.reserved, account.offered = account.length > 0, 0, 0

    def settle(self, account, length):
        account.length = length
        account.offloaded &= length > 0
        account.reserved *= account.reserved > length
        self.offer(account)
        end = self.pages_for(max(length, account.reserved))
        for group, table in enumerate(account.tables):
            if not account.offloaded:
                first = max(account.firsts[group], self.first_kept(group, length))
                account.firsts[group] = first if length else 0
            account.tables[group] = {
                index: page for index, page in table.items() if account.firsts[group] <= index < end
            }

    # Steps

    def partial_page(self, account, group):
        """The one that its next token would share with committed ones."""
        if account.length % self.size and not account.offloaded:
            return account.tables[group][account.length // self.size]
        return None

    def copying_in_doubt(self, account):
        pages = [self.partial_page(account, group) for group in self.groups]
        return any(page and page.in_doubt for page in pages)

    def must_copy(self, account, group, count):
        page = self.partial_page(account, group) if count else None
        others = [other for other in self.accounts if other is not account]
        shared = self.held(group, others) | self.traces().keys()
        return page is not None and (page.in_tree or page in shared)

    def missing(self, account, group, count):
        indices = range(account.firsts[group], self.pages_for(account.length + count))
        return [index for index in indices if index not in account.tables[group]]

    def demand(self, counts, rank, beside=None):
        """By group, what a step adds to those accounts' pages on a rank, given its new tokens."""
        demand = []
        for group in self.groups:
            wanted = set()
            for account, count in counts.items():
                traces = self.usable_traces(account)
                for index in self.missing(account, group, count):
                    if self.is_on(rank, index):
                        trace = traces.get((group, index))
                        wanted.add(trace.page if trace else Page())
            copies = sum(
                self.must_copy(account, group, count)
                for account, count in counts.items()
                if self.is_on(rank, account.length // self.size)
            )
            demand.append(len(wanted - self.held(group, beside)) + copies)
        return demand

    def take(self, account, group, index):
        trace = self.usable_traces(account).get((group, index))
        if not trace:
            return Page()
        if trace.page not in self.held(group) and trace.page not in self.unused_prefixes():
            trace.page = Page()
        return trace.page

    def begin(self, counts):
        for account, count in counts.items():
            for group, table in enumerate(account.tables):
                if self.must_copy(account, group, count):
                    account.displaced[group] = self.partial_page(account, group)
                    table[account.length // self.size] = Page()
                for index in self.missing(account, group, count):
                    table[index] = self.take(account, group, index)
        for account in counts:
            account.in_step, account.offloaded = True, False
            self.offer(account)

    def end(self, account, added):
        """`added` is None for an abort."""
        if added is None:
            for group, page in account.displaced.items():
                account.tables[group][account.length // self.size] = page
        account.displaced, account.in_step = {}, False
        self.settle(account, account.length + (added or 0))
