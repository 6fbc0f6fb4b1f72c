"""What a secure sum of 500 devices costs, and how often it outlasts the loss of 50.

python -m tests.measurements.secure_sum
"""

import time

import numpy as np
from flwr.common.secure_aggregation.crypto.shamir import combine_shares

from fedasr.defenses.specs import parse_defenses
from fedasr.flower.secure_sum import Member, Terms
from tests.fedasr.test_neighborhoods import DEVICES, ROUNDS, survived

SPEC, WEIGHTS = "distributed-dp:epsilon=3.24,norm=0.0035,updates=20,cohort=450", 46_848


def timed(what, work):
    start = time.process_time()
    work()
    print(f"{what}: {time.process_time() - start:.2f} s")


if __name__ == "__main__":
    terms = Terms.of(parse_defenses(SPEC))
    size, threshold = terms.neighborhood(DEVICES)
    share = survived(DEVICES, DEVICES - terms.cohort, size, threshold)
    print(f"{threshold} of {size} shares are left everywhere in {share:.2%} of {ROUNDS} rounds")
    members = [Member.new(node, 1, terms) for node in range(DEVICES)]
    roster, first = {member.node: member.public_keys for member in members}, members[0]
    timed("A device shares its keys", lambda: first.share(roster))
    timed("A device masks its update", lambda: first.masked(np.zeros(WEIGHTS)))
    shares = list(first.seed_shares.values())[:threshold]
    timed("The server recovers one seed", lambda: combine_shares(shares))
