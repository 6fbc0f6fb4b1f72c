"""Whatever a server says about rosters and losses, it opens no sum of too few honest devices.

The server holds the colluders' and the fake devices' secrets, and has them say anything to anyone.
It then recovers every secret that it has enough shares of, and opens every sum that those allow.
"""

import random
from collections import defaultdict
from contextlib import suppress

import numpy as np
import pytest
from scipy.sparse.csgraph import connected_components

from fedasr.defenses.enrollment import Credentials
from fedasr.errors import Refusal
from fedasr.flower import primitives
from fedasr.flower.primitives import SECRET_BYTES, mask
from fedasr.flower.secure_sum import MaskedSum, Member, Terms, paired_masks

AUTHORITY, FORGER = Credentials.new_authority(), Credentials.new_authority()
ENROLLED = [AUTHORITY.issue(1) for _ in range(20)]
FORGED = FORGER.issue(1)


def terms_for(honest, colluders, enrolled=False):
    cohort = honest + colluders
    return Terms(spec="a spec", cohort=cohort, colluders=colluders, enrolled=enrolled, reach=99)


class Round:
    """Nodes from 1 are honest, then come the colluders, and then the fakes."""

    def __init__(self, terms, honest, fakes=0):
        self.terms, self.honest = terms, range(1, honest + 1)
        self.corrupt = range(honest + 1, honest + terms.colluders + fakes + 1)
        real = honest + terms.colluders
        self.members = {n: Member(node=n, run=1, terms=terms) for n in range(1, real + fakes + 1)}
        # A fake has a certificate from another authority, or a copy of a colluder's.
        spare = [FORGED, ENROLLED[real] if terms.colluders else FORGED]
        papers = {n: ENROLLED[n] if n <= real else spare[n % 2] for n in self.members}
        self.papers = papers if terms.enrolled else dict.fromkeys(papers)
        self.keys = {n: member.advertise(self.papers[n]) for n, member in self.members.items()}
        self.sent, self.masked, self.partners, self.shares = {}, {}, {}, defaultdict(dict)

    def share(self, rosters):
        for node in self.honest:
            with suppress(Refusal):
                roster = {n: self.keys[n] for n in rosters[node]}
                self.sent[node] = self.members[node].share(roster, self.papers[node])

    def corrupt_towards(self, node):
        """Each corrupt device, as one that shares this device's view of the round."""
        view, twins = self.members[node].roster, {}
        for n in set(self.corrupt) & set(view):
            with suppress(Refusal):
                twin = self.members[n].model_copy()
                twins[n] = twin, twin.share(view, None)
        return twins

    def train(self, delivered):
        """What an honest device deals to a corrupt one is the server's, whatever comes after."""
        for node in self.sent:
            member, twins = self.members[node], self.corrupt_towards(node)
            for n, (twin, _) in twins.items():
                dealt = twin._unseal(twin._view(), {node: self.sent[node][n]})[node]
                for share in filter(None, (dealt[:SECRET_BYTES], dealt[SECRET_BYTES:])):
                    self.learn(node, n, share, is_seed=share == dealt[:SECRET_BYTES])
            sealed = {n: each[node] for n, each in self.sent.items() if node in each}
            sealed |= {n: theirs[node] for n, (_, theirs) in twins.items()}
            with suppress(Refusal):
                member.join({n: sealed[n] for n in delivered[node] if n in sealed})
                self.masked[node] = member.masked(np.full(2, float(node)))
                self.partners[node] = set(member.members) - {node}

    def unmask(self, lists):
        said = {}
        for node in self.masked:
            with suppress(Refusal):
                said[node] = self.members[node].confirm(lists[node])
        for node in said:
            member = self.members[node]
            confirmations = {n: each[node] for n, each in said.items() if node in each}
            for n, (twin, _) in self.corrupt_towards(node).items():
                twin.members = member.members
                confirmations[n] = twin._seal(twin._view(member.members), {})[node]
            with suppress(Refusal):
                for owner, share in member.unmask(confirmations).items():
                    self.learn(owner, node, share, is_seed=owner in member.members)

    def learn(self, owner, holder, share, is_seed):
        if owner in self.honest:
            point = sorted(self.members[owner].roster).index(holder) + 1
            self.shares[owner, is_seed][point] = share

    def knows(self, node, is_seed):
        secret = self.members[node].seed if is_seed else self.members[node].mask_key
        return node in self.corrupt or primitives.combine(self.shares[node, is_seed]) == secret

    def opened(self):
        """The sets of honest devices whose masks all cancel or are known. Each is really opened."""
        keys = {node for node in self.members if self.knows(node, is_seed=False)}
        hidden = {n: set() if n in keys else own - keys for n, own in self.partners.items()}
        nodes = list(hidden)
        if not nodes:
            return []
        _, labels = connected_components(np.array([[v in hidden[u] for v in nodes] for u in nodes]))
        groups = [{n for n, at in zip(nodes, labels, strict=True) if at == g} for g in set(labels)]
        groups = [
            group
            for group in groups
            if all(self.knows(u, is_seed=True) for u in group)
            and all(u in hidden.get(v, ()) for u in group for v in hidden[u])
        ]
        for group in groups:
            assert self.total(group, hidden) == pytest.approx(sum(group), abs=0.01)
        return groups

    def total(self, group, hidden):
        total = np.zeros(2, "u8")
        for node in group:
            member = self.members[node]
            known = {n: self.keys[n] for n in self.partners[node] - hidden[node]}
            masks = mask(member.seed, 2) + paired_masks(node, member.mask_key, known, 2)
            total += self.masked[node] - masks
        return float(total[0]) * 2 * 99 / 2**22 - 99 * len(group)


def lie(rng, round_):
    """Tells groups of devices different things at each stage, with the corrupt in most lists."""

    def told():
        honest = rng.sample(round_.honest, len(round_.honest))
        count = rng.choice([1, 1, 2, 2, 3])
        lists = {}
        for group in (honest[start::count] for start in range(count)):
            more = rng.choice([0, 0, 0.3, 0.8, 1])
            nodes = {*group, *(n for n in honest if rng.random() < more)}
            nodes |= {n for n in round_.corrupt if rng.random() < 0.95}
            nodes -= {n for n in group if rng.random() < rng.choice([0, 0.2])}
            lists |= dict.fromkeys(group, nodes)
        return lists

    truth = dict.fromkeys(round_.honest, frozenset(round_.members))
    round_.share(told() if rng.random() < 0.25 else truth)
    round_.train(told() if rng.random() < 0.4 else truth)
    lists = told()
    round_.unmask({n: lists[n] & set(round_.members[n].members) for n in lists})


def search(rounds, enrolled, seed=0):
    """How many sums were opened, and how many of them had too few honest devices."""
    rng, sums, too_small = random.Random(seed), 0, 0
    for _ in range(rounds):
        terms = terms_for(honest := rng.randint(2, 4), rng.randint(0, 2), enrolled)
        round_ = Round(terms, rng.randint(honest, 2 * honest + 1), enrolled * rng.randint(0, 4))
        lie(rng, round_)
        sums += len(groups := round_.opened())
        too_small += sum(len(group) < honest for group in groups)
    return sums, too_small


@pytest.mark.parametrize("neighbors", [None, 5])
@pytest.mark.parametrize(("enrolled", "rounds"), [(False, 250), (True, 80)])
def test_no_sum_of_fewer_honest_devices_is_opened(enrolled, rounds, neighbors, monkeypatch):
    if neighbors:
        small = lambda terms, n: (min(neighbors, n), terms.majority(min(neighbors, n)))  # noqa: E731
        monkeypatch.setattr(Terms, "neighborhood", small)
    sums, too_small = search(rounds, enrolled)
    assert (too_small, sums > rounds / 10) == (0, True)


def test_the_search_finds_the_split_round_if_a_majority_ignores_the_colluders(monkeypatch):
    monkeypatch.setattr(Terms, "majority", lambda terms, devices: devices // 2 + 1)
    assert search(250, enrolled=False)[1] > 0


def test_the_search_finds_fake_devices_if_no_certificate_is_checked(monkeypatch):
    monkeypatch.setattr(Member, "_enrolled", lambda member, roster, credentials: roster)
    assert search(80, enrolled=True)[1] > 0


@pytest.mark.parametrize("is_mended", [True, False])
def test_one_colluder_cannot_confirm_two_halves_of_a_round(is_mended, monkeypatch):
    if not is_mended:
        monkeypatch.setattr(Terms, "majority", lambda terms, devices: devices // 2 + 1)
    round_ = Round(terms_for(honest=4, colluders=1), honest=8)
    truth = dict.fromkeys(round_.honest, range(1, 10))
    round_.share(truth)
    round_.train(truth)
    round_.unmask({n: [1, 2, 3, 4, 9] if n < 5 else [5, 6, 7, 8, 9] for n in round_.honest})
    assert round_.opened() == ([] if is_mended else [{n} for n in range(1, 9)])


@pytest.mark.parametrize("enrolled", [False, True])
def test_an_honest_round_finishes_whenever_a_quorum_is_left(enrolled):
    rng = random.Random(0)
    for _ in range(25):
        terms = terms_for(rng.randint(2, 4), rng.randint(0, 2), enrolled)
        round_ = Round(terms, honest=terms.cohort + rng.randint(0, 6))
        members, left = round_.members, rng.sample(list(round_.members), len(round_.members))

        def survivors(left=left, quorum=terms.quorum(len(members))):  # noqa: B008
            del left[rng.randint(quorum, len(left)) :]
            return list(left)

        sent = {n: members[n].share(round_.keys, round_.papers[n]) for n in survivors()}
        for node in survivors():
            members[node].join({n: each[node] for n, each in sent.items()})
        masked = {n: members[n].masked(np.full(2, float(n))) for n in left}
        said = {n: members[n].confirm(masked) for n in survivors()}
        shares = {n: members[n].unmask({m: said[m][n] for m in said}) for n in survivors()}
        mean = MaskedSum(terms, round_.keys, sent, masked).mean(shares)
        assert mean == pytest.approx(np.mean(list(masked)), abs=1e-3)
