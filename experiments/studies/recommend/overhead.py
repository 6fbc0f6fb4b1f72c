"""The bytes and the time that a recipe takes in a round, measured on one device's real work."""

import time

import numpy as np
import torch

from fedasr.defenses.enrollment import Credentials
from fedasr.defenses.specs import parse_defenses, with_sums_of
from fedasr.flower import primitives
from fedasr.flower.protection import secret_generator
from fedasr.flower.secure_sum import Member, Packet, Terms
from fedasr.results.recommendation import Overhead

_MOST_DEVICES, _MOST_WEIGHTS = 500, 100_000
"""Above these, the figures are scaled up from a smaller round."""
_FLOAT_BYTES = 4


def undefended(weights: int) -> Overhead:
    return Overhead(sent=_FLOAT_BYTES * weights, received=_FLOAT_BYTES * weights)


def overhead(spec: str, devices: int, weights: int) -> Overhead:
    """`spec` is the mod's, and `devices` begin the round."""
    defenses, plain = parse_defenses(spec), undefended(weights)
    values, start = min(weights, _MOST_WEIGHTS), time.process_time()
    defenses.alter_update({"update": torch.zeros(values)}, secret_generator())
    noising = (time.process_time() - start) * weights / values
    if defenses.smallest_sum == 1:
        return plain.model_copy(update={"device_seconds": noising})

    terms, count = Terms.of(defenses), min(devices, _MOST_DEVICES)
    size, threshold = terms.neighborhood(devices)
    if count < devices:
        terms = Terms.of(with_sums_of(defenses, count))
    authority = Credentials.new_authority()
    members = [Member(node=2**63 + number, run=0, terms=terms) for number in range(count)]
    credentials = {each.node: authority.issue(1) if terms.enrolled else None for each in members}
    roster = {each.node: each.advertise(credentials[each.node]) for each in members}
    device, clock = members[0], [time.process_time()]

    def lap() -> float:
        clock.append(time.process_time())
        return clock[-1] - clock[-2]

    sealed, sharing = device.share(roster, credentials[device.node]), lap()
    _, masking = device.masked(np.zeros(values)), lap() * weights / values
    shares = dict.fromkeys(range(1, threshold + 1), device.seed)
    _, recovering = primitives.combine(shares), lap()

    def length(**fields: object) -> int:
        packet = Packet.model_validate({"stage": "share", **fields})
        return round(len(str(packet.as_record()["json"])) * devices / count)

    confirmations = dict.fromkeys(sealed, primitives.encrypt(device.seed, b"", b""))
    both_ways = length(sealed=sealed) + length(sealed=confirmations)
    unmasking = length(shares=dict.fromkeys(roster, device.seed)) * size // devices
    return Overhead(
        sent=primitives.WORD.itemsize * weights + both_ways + unmasking,
        received=plain.received + both_ways + length(roster=roster, members=list(roster)),
        device_seconds=noising + (sharing + masking) * devices / count,
        # The server draws the masks of each lost device again, and the own masks of the others.
        server_seconds=devices * recovering
        + (devices - defenses.smallest_sum + 1) * masking * devices / count,
    )
