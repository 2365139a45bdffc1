"""Random operations from several clients, beside dense attention and a ledger of pages."""

import contextlib
import hashlib
import itertools
import random
from collections import Counter
from dataclasses import dataclass, field

import pytest
import torch

import attnd
from daemons import eventually
from decoder import states_of
from ledger import Ledger

CLIENTS = 3
MOST_SEQUENCES = 10
# Its two groups have pages of one size, which makes the daemon's budget a number of pages.
TWO_GROUPS = {"layers": 2, "head_dim": 64, "window": [None, 20], "page_size": 16, "rollback": 5}


@dataclass
class OpenStep:
    step: attnd.Step
    client: int
    counts: dict  # by account
    parents: list
    keep: list
    states: list  # for each new token, those of the tokens that it sees
    appended: bool = False
    fenced: bool = False
    leaving: list = field(default_factory=list)  # accounts that go when it ends


def path_to(node, parents):
    return [] if node < 0 else [*path_to(parents[node], parents), node]


class Simulation:
    """Each operation does one thing to the daemon and to the ledger, or returns False."""

    def __init__(self, daemon, model, seed, spills, context_ranks=1):
        self.daemon, self.model, self.spills = daemon, model, spills
        self.rng = random.Random(seed)
        self.clients, self.caches = {}, {}
        for client in range(CLIENTS):
            self.connect(client)
        self.size = model.arguments["page_size"]
        windows = [shape[-1] for shape in dict.fromkeys(layer.shape for layer in model.layers)]
        self.ledger = Ledger(windows, self.size, model.arguments.get("rollback", 0), context_ranks)
        self.handles, self.owners = {}, {}  # by account, unless it is detached
        self.steps, self.texts = [], [[]]
        self.names = (f"name {number}" for number in itertools.count())
        self.prefix_tokens = 0
        self.stats = self.caches[0].stats()
        self.seen, self.outputs = Counter(), hashlib.sha256()

    def connect(self, client):
        self.clients[client] = attnd.connect(self.daemon.tcp if client == 1 else self.daemon.unix)
        self.caches[client] = self.model.cache(self.clients[client], fingerprint="weights")

    def run(self, count):
        operations, weights = zip(*OPERATIONS.items(), strict=True)
        while count > 0:
            (operation,) = self.rng.choices(operations, weights)
            if operation(self) is not False:
                self.seen[operation.__name__] += 1
                self.check(operation.__name__)
                count -= 1

    def leave(self):
        """All the memory must come back."""
        for client in self.clients.values():
            client.close()
        with attnd.connect(self.daemon.unix) as client:
            cache = self.model.cache(client, fingerprint="weights")
            eventually(lambda: client.status()["clients"] == 1)
            for info in cache.sequences():
                cache.resume(info.name).close()
            cache.drop()
            assert client.status()["devices"][0]["kv_bytes_taken"] == 0

    def check(self, after):
        ledger, accounts = self.ledger, self.ledger.accounts
        # A close is not waited for, but a client's later requests follow it.
        for cache in self.caches.values():
            self.stats = cache.stats()
        assert self.stats.pages_used == ledger.used(), after
        assert self.stats.pages_evictable in ledger.evictable()
        assert self.stats.sequences == len(accounts)
        assert self.stats.tokens == sum(account.length for account in accounts)
        assert self.stats.sequences_offloaded == sum(account.offloaded for account in accounts)
        assert self.stats.prefix_tokens == self.prefix_tokens
        if account := self.pick(idle=False):
            handle = self.handles[account]
            info = handle.info()
            assert handle.length == info.length == account.length
            assert handle.tokens == account.ids[: account.known]
            assert (info.pages, info.name) == (sum(map(len, account.tables)), account.name)

    # Choices

    def pick(self, idle=True, named=False):
        fit = [a for a in self.handles if not (idle and a.in_step) and (a.name or not named)]
        return self.rng.choice(fit) if fit else None

    def idle_together(self):
        """Some sequences of one client."""
        first = self.pick()
        owner = self.owners.get(first)
        fit = [a for a in self.handles if self.owners[a] == owner and not a.in_step]
        return owner, self.rng.sample(fit, self.rng.randint(min(len(fit), 1), len(fit)))

    def new_ids(self, count):
        return self.rng.choices((0, 1, -1 << 40), k=count)

    def plan(self, account, length):
        account.ids += self.new_ids(max(length - len(account.ids), 0))

    def some_tokens(self):
        return self.rng.choice((0, 1, 1, 1, 3, self.size, self.rng.randrange(3 * self.size + 4)))

    def some_name(self):
        return next(self.names) if self.rng.random() < 0.3 else None

    def hold(self, account, client, handle):
        self.handles[account], self.owners[account] = handle, client
        assert handle.length == account.length

    def release(self, account):
        del self.owners[account]
        return self.handles.pop(account)

    def step_of(self, account):
        return next(step for step in self.steps if account in step.counts)

    # Pressure

    def follow_spills(self, spared):
        """The daemon chooses whom to spill, but only among the idle."""
        cache = self.caches[0]
        stats, spilled = cache.stats(), []
        if stats.sequences_offloaded or self.stats.sequences_offloaded:
            named = {info.name: info for info in cache.sequences()}
            for account in self.ledger.accounts:
                if account in self.handles or account.name:
                    info = named[account.name] if account.name else self.handles[account].info()
                    if info.offloaded and not account.offloaded:
                        assert not any((account.in_step, account.reserved, account in spared))
                        spilled.append(account)
        for account in spilled:
            self.ledger.offload(account)
        self.seen["spilled"] += len(spilled)
        return spilled, stats

    def fits(self, counts, beside=None):
        """Whether a step can have its pages while only these accounts keep theirs."""
        return all(self.fits_on(rank, counts, beside) for rank in range(self.ledger.ranks))

    def fits_on(self, rank, counts, beside):
        ledger, limit = self.ledger, self.stats.pages_limit // self.ledger.ranks
        demand = ledger.demand(counts, rank, beside)
        totals = [len(ledger.held(group, beside, rank)) + more for group, more in enumerate(demand)]
        return sum(totals) <= limit if self.spills else max(totals) <= limit // len(totals)

    def obtainable(self, rank, stats):
        """The pages there that are free or evictable."""
        ledger = self.ledger
        if ledger.ranks == 1:
            return stats.pages_free + stats.pages_evictable
        held = sum(len(ledger.held(group, rank=rank)) for group in ledger.groups)
        return stats.pages_limit // ledger.ranks - held

    def take_pages(self, counts, request):
        """Begins a step in the ledger, unless the daemon rightly refuses `request`."""
        ledger, ranks = self.ledger, range(self.ledger.ranks)
        most = max(max(ledger.demand(counts, rank)) for rank in ranks)
        had_room = self.fits(counts)
        try:
            result, refusal = request(), None
        except attnd.OutOfPages as error:
            result, refusal = None, error
        spilled, stats = self.follow_spills(counts)
        assert not spilled or (self.spills and not had_room)
        if most > self.stats.pages_free // len(ledger.groups) // len(ranks):
            self.seen["evicted"] += stats.pages_evictable < self.stats.pages_evictable
            ledger.may_have_evicted(stats.pages_evictable == 0, () if refusal else counts)
        if refusal:
            pinned = [a for a in ledger.accounts if a.in_step or a.reserved or a in counts]
            beside = pinned if self.spills else None
            assert not self.fits(counts, beside), refusal
            assert (refusal.needed, refusal.free) in [
                (sum(ledger.demand(counts, rank)), self.obtainable(rank, stats)) for rank in ranks
            ]
            self.seen["refused"] += 1
            return False, None
        self.seen["restored"] += sum(account.offloaded for account in counts)
        ledger.begin(counts)
        self.seen["copied"] += sum(len(account.displaced) for account in counts)
        return True, result

    # Sequences

    def open(self):
        if len(self.ledger.accounts) >= MOST_SEQUENCES:
            return False
        rng, ledger, client = self.rng, self.ledger, self.rng.randrange(CLIENTS)
        earlier = rng.choice(self.texts[-8:])
        ids = earlier[: rng.choice((None, rng.randint(0, len(earlier))))]
        ids += self.new_ids(self.some_tokens())
        account = ledger.blank(ids, rng.choice(("", "", "", "salt")), self.some_name())
        least, most = ledger.match(account, False), ledger.match(account, True)
        had_room = self.fits({account: most})
        handle = self.caches[client].sequence(ids, salt=account.salt, name=account.name)
        length = handle.length
        assert (most if had_room else least) <= length <= most
        if least < most:
            spilled, stats = self.follow_spills(())
            assert not spilled or (self.spills and not had_room)
            self.seen["restored a prefix"] += stats.pages_spilled < self.stats.pages_spilled
            ledger.may_have_evicted(none_left=False)
            ledger.may_have_restored(account, most)
        self.prefix_tokens += length
        self.seen["hit"] += length > 0
        if ledger.adopt(account, length):
            self.hold(account, client, handle)
        else:
            self.probe(self.caches[client], handle, states_of(ids[: length + 1], account.salt))
        return None

    def probe(self, cache, handle, states):
        """Checks the keys of a match whose pages the ledger cannot name, and closes it."""
        with contextlib.suppress(attnd.OutOfPages), cache.step([handle], [1]) as step:
            outputs = self.model.attend(step, states[-1:])
            for layer, out in zip(self.model.layers, outputs, strict=True):
                layer.check(out, states)
            step.abort()
        handle.close()
        cache.stats()
        self.follow_spills(())
        self.ledger.may_have_evicted(none_left=False)

    def close(self):
        if len(self.ledger.accounts) < MOST_SEQUENCES // 2 or not (account := self.pick()):
            return False
        self.release(account).close()
        self.ledger.accounts.remove(account)
        return None

    def fork(self):
        if len(self.ledger.accounts) >= MOST_SEQUENCES or not (source := self.pick(idle=False)):
            return False
        fork = self.ledger.copy(source, self.some_name())
        self.ledger.accounts.append(fork)
        self.hold(fork, self.owners[source], self.handles[source].fork(name=fork.name))
        return None

    def truncate(self):
        if not (account := self.pick()):
            return False
        length = max(account.length - self.some_tokens(), 0)
        if self.ledger.can_truncate(account, length):
            keep_ids = self.rng.random() < 0.3
            self.handles[account].truncate(length, keep_ids=keep_ids)
            self.ledger.truncate(account, length, keep_ids)
        else:
            with pytest.raises(attnd.InvalidArgument, match="slid out"):
                self.handles[account].truncate(length)
        return None

    def extend(self):
        if not (account := self.pick()):
            return False
        known = max(account.known, account.length + self.rng.randint(-2, 2))
        self.plan(account, known)
        start = self.rng.choice((None, self.rng.randint(0, account.known)))
        first = account.known if start is None else start
        self.handles[account].extend(account.ids[first:known], start=start)
        account.known = known
        self.ledger.offer(account)
        self.texts.append(account.ids[:known])
        return None

    def reorder(self):
        client, accounts = self.idle_together()
        if len(accounts) < 2:
            return False
        sources = self.rng.choices(range(len(accounts)), k=len(accounts))
        self.caches[client].reorder([self.handles[account] for account in accounts], sources)
        moves = [(a, accounts[s]) for a, s in zip(accounts, sources, strict=True)]
        copies = {a: self.ledger.copy(source, a.name) for a, source in moves if source is not a}
        for account, copy in copies.items():
            vars(account).update(vars(copy))
        return None

    def reserve(self):
        if not (account := self.pick()) or self.ledger.copying_in_doubt(account):
            return False
        count = self.some_tokens()
        granted, _ = self.take_pages({account: count}, lambda: self.handles[account].reserve(count))
        if granted:
            account.reserved = account.length + count
            self.ledger.end(account, 0)
        return None

    def offload(self):
        if not (account := self.pick()):
            return False
        self.handles[account].offload()
        self.ledger.offload(account)
        return None

    # Steps

    def begin(self):
        rng = self.rng
        client, accounts = self.idle_together()
        counts = {a: self.some_tokens() for a in accounts if not self.ledger.copying_in_doubt(a)}
        if not counts:
            return False
        tree, partial = rng.random() < 0.25, rng.random() < 0.15
        parents = [
            [rng.randrange(-1, j) if tree and j else j - 1 for j in range(n)]
            for n in counts.values()
        ]
        handles = [self.handles[account] for account in counts]
        granted, step = self.take_pages(
            counts,
            lambda: self.caches[client].step(
                handles, counts.values(), parents=parents if tree else None
            ),
        )
        if not granted:
            return None

        keep, states = [], []
        for (account, count), own in zip(counts.items(), parents, strict=True):
            path = path_to(rng.randrange(-1, count) if tree or partial else count - 1, own)
            self.plan(account, account.length + len(path))
            guesses = [100 + node for node in range(count)]
            for position, node in enumerate(path, account.length):
                guesses[node] = account.ids[position]
            past = account.ids[: account.length]
            keep.append(path)
            states.append(
                [
                    states_of(past + [guesses[j] for j in path_to(node, own)], account.salt)
                    for node in range(count)
                ]
            )
        self.steps.append(OpenStep(step, client, counts, parents, keep, states))
        if rng.random() < 0.7:
            self.finish(self.steps[-1])
        elif rng.random() < 0.5:
            self.attend(self.steps[-1])
        return None

    def attend(self, opened):
        """A second time it only reads, to show that nothing has disturbed the step's keys."""
        newest = [seen[-1] for states in opened.states for seen in states]
        for index, layer in enumerate(self.model.layers):
            out = opened.step.attend(index, *layer.inputs(newest)[: 1 if opened.appended else None])
            self.outputs.update(bytes(out.flatten().view(torch.uint8).tolist()))
            parts = out.split(list(opened.counts.values()))
            for part, parents, states in zip(parts, opened.parents, opened.states, strict=True):
                if states and len(path_to(len(parents) - 1, parents)) == len(parents):
                    layer.check(part, states[-1])
                else:
                    for row, seen in zip(part, states, strict=True):
                        layer.check(row[None], seen)
        opened.appended = True

    def finish(self, opened=None):
        if not self.steps:
            return False
        opened = opened or self.rng.choice(self.steps)
        whole = [len(path) for path in opened.keep] == list(opened.counts.values())
        commit = self.rng.random() < 0.85 and not opened.fenced
        if opened.fenced:
            with pytest.raises((attnd.SequenceLost, attnd.InvalidArgument)):
                opened.step.commit(opened.keep)
        else:
            self.attend(opened)
        if commit:
            opened.step.commit(None if whole else opened.keep)
        opened.step.abort()
        self.seen["aborted" if not commit else "committed" if whole else "kept a path"] += 1
        self.end(opened, commit)
        return None

    def end(self, opened, commit):
        self.steps.remove(opened)
        for (account, count), path in zip(opened.counts.items(), opened.keep, strict=True):
            if commit and len(path) < count:
                skips = path != list(range(len(path)))
                self.ledger.forget_ids(account, account.length + (0 if skips else len(path)))
            self.ledger.end(account, len(path) if commit else None)
        for account in opened.leaving:
            self.ledger.accounts.remove(account)

    # Names and clients

    def set_aside(self, account):
        account.reserved = 0
        self.ledger.settle(account, account.length)

    def detach(self):
        if not (account := self.pick(named=True)):
            return False
        self.release(account).detach()
        self.set_aside(account)
        return None

    def resume(self):
        detached = [a for a in self.ledger.accounts if a.name and a not in self.handles]
        if not detached:
            return False
        account, client = self.rng.choice(detached), self.rng.randrange(CLIENTS)
        self.hold(account, client, self.caches[client].resume(account.name))
        return None

    def take_over(self):
        if not (account := self.pick(idle=False, named=True)):
            return False
        client = self.rng.randrange(CLIENTS)
        with pytest.raises(attnd.PermissionDenied):
            self.caches[client].resume(account.name)
        new = self.caches[client].resume(account.name, takeover=True)
        old = self.release(account)
        with pytest.raises(attnd.SequenceLost):
            old.truncate(0)
        if account.in_step:
            opened = self.step_of(account)
            opened.fenced = True
            opened.leaving.append(account)
            successor = self.ledger.copy(account, account.name)
            account.name, account = None, successor
            self.ledger.accounts.append(account)
        else:
            self.set_aside(account)
        self.hold(account, client, new)
        return None

    def disconnect(self):
        client = self.rng.randrange(CLIENTS)
        self.clients[client].close()
        self.connect(client)
        eventually(lambda: self.clients[client].status()["clients"] == CLIENTS)
        for opened in [opened for opened in self.steps if opened.client == client]:
            self.end(opened, commit=False)
        for account in [a for a, owner in self.owners.items() if owner == client]:
            self.release(account)
            if account.name:
                self.set_aside(account)
            else:
                self.ledger.accounts.remove(account)


OPERATIONS = {
    Simulation.begin: 30,
    Simulation.finish: 12,
    Simulation.open: 12,
    Simulation.close: 10,
    Simulation.extend: 10,
    Simulation.truncate: 8,
    Simulation.fork: 5,
    Simulation.reorder: 3,
    Simulation.reserve: 3,
    Simulation.offload: 2,
    Simulation.detach: 2,
    Simulation.resume: 5,
    Simulation.take_over: 2,
    Simulation.disconnect: 1,
}
