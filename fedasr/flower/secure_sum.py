"""The secure sum: the double masking of Bonawitz et al. (2017), from the parts of Flower's SecAgg+.

Each device adds a mask of its own, and one for every other device, which cancels in the sum. The
server removes the own masks of the devices that stayed and the paired masks of those that left,
from Shamir shares that each device's neighbors hold.

Shares are given out only for a list that all devices on it have confirmed to each other. Such a
list holds the cohort and a majority of the round, and a device confirms only ever shorter lists.
So any two such lists are nested, the paired masks within the shortest stay secret, and no sum of
fewer devices can be opened. The seed of the own mask is first shared with the confirmation: up to
then, the masked update tells nothing, and a halted round costs no budget.
"""

import base64
import secrets
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms
from flwr.app import ConfigRecord, Message
from flwr.common.secure_aggregation import secaggplus_utils as plaintexts
from flwr.common.secure_aggregation.crypto import shamir, symmetric_encryption
from flwr.common.secure_aggregation.quantization import dequantize, quantize
from flwr.supercore.primitives import asymmetric
from pydantic import BaseModel, ConfigDict
from scipy.stats import hypergeom

from fedasr.defenses.after_training import LEVELS, LocalDp
from fedasr.defenses.specs import Defenses
from fedasr.errors import InputError, Refusal
from fedasr.models.weights import Sends
from fedasr.storage.digests import digest

SMALLEST = 101
"""Shamir's scheme costs the square of this. Flower wants an odd number."""
_HALTED = 0.01
PACKET, MASKED = "fedasr-protocol", "masked"
Stage = Literal["setup", "share", "mask", "confirm", "unmask"]
Roster = dict[int, tuple[bytes, bytes]]
"""For each device, its public keys: for masks, and for letters."""

_CURVE, _KEY_BYTES = ec.SECP384R1, 48
# Sums wrap around in this type, which has room for any number of devices.
_WORD = np.dtype("<u8")


def neighborhoods(devices: int, lost: int) -> Iterator[tuple[int, int]]:
    """Yields sizes, the cheapest first, each with the highest threshold that outlasts the loss.

    If `lost` devices drop out at random, all neighborhoods keep the threshold in 99% of rounds, by
    a union bound. A threshold is a majority, so that no two disjoint groups both reach it. The
    last size is the whole round, which always keeps its threshold.
    """
    for size in range(SMALLEST, devices, 20):
        threshold = size - int(hypergeom.isf(_HALTED / devices, devices, lost, size) if lost else 0)
        if 2 * threshold > size:
            yield size, threshold
    yield devices, devices - lost


class _Record(BaseModel):
    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    def as_record(self) -> ConfigRecord:
        return ConfigRecord({"json": self.model_dump_json()})


class Packet(_Record):
    """A packet passes between the server and a device. Each stage fills the fields it needs."""

    stage: Stage
    terms: str = ""
    roster: Roster = {}
    letters: dict[int, bytes] = {}
    """Encrypted from one device to another, and listed by the other end."""
    members: list[int] = []
    shares: dict[int, bytes] = {}
    sends: Sends | None = None
    """In every answer of a device, and only there."""

    @classmethod
    def read(cls, message: Message) -> "Packet":
        return cls.model_validate_json(str(message.content.config_records[PACKET]["json"]))


class Terms(_Record):
    """The terms are what the spec fixes about a sum. A device joins only under its own terms."""

    noise: str
    cohort: int
    reach: float

    @classmethod
    def of(cls, defenses: Defenses) -> "Terms":
        noisy = [(s.spec, s.defense) for s in defenses.stages if isinstance(s.defense, LocalDp)]
        if not noisy:
            raise InputError(f"{defenses.spec} has no local-dp or distributed-dp. Add one.")
        spec, last = noisy[-1]
        try:
            last.check_levels()
        except Refusal as error:
            raise InputError(f"{spec}: {error}.") from None
        cohort = max(defenses.cohort, last.guarantee.cohort)
        return cls(noise=spec, cohort=cohort, reach=last.reach)

    def __str__(self) -> str:
        return f"{self.noise} in sums of {self.cohort}"

    def quorum(self, devices: int) -> int:
        """The fewest devices that a sum may hold, in a round that began with so many."""
        return max(self.cohort, devices // 2 + 1)

    def neighborhood(self, devices: int) -> tuple[int, int]:
        """How many devices hold a share of each secret, and how many shares recover it."""
        lost = devices - self.quorum(devices)
        if devices > SMALLEST and self.cohort < self.quorum(devices):
            # To outlast the loss of half would take the whole round as each neighborhood.
            lost = devices // 3
        return next(neighborhoods(devices, lost))


class Member(_Record):
    """A member is one device's side of one round. It raises where the server asks for too much."""

    node: int
    run: int
    terms: Terms
    stage: Stage = "setup"
    mask_key: bytes
    letter_key: bytes
    seed: bytes
    roster: Roster = {}
    shared_keys: dict[int, bytes] = {}
    members: list[int] = []
    key_shares: dict[int, bytes] = {}
    """The shares that it holds of its neighbors' mask keys."""
    seed_shares: dict[int, bytes] = {}
    """The shares of its own seed, by the neighbor that each is for."""

    @classmethod
    def new(cls, node: int, run: int, terms: Terms) -> "Member":
        # The bare number makes far shorter shares than Flower's PEM text.
        keys = (ec.generate_private_key(_CURVE()).private_numbers() for _ in range(2))
        one, other = (key.private_value.to_bytes(_KEY_BYTES) for key in keys)
        seed = secrets.token_bytes(32)
        return cls(node=node, run=run, terms=terms, mask_key=one, letter_key=other, seed=seed)

    @property
    def public_keys(self) -> tuple[bytes, bytes]:
        one, other = (_private(key).public_key() for key in (self.mask_key, self.letter_key))
        return asymmetric.public_key_to_bytes(one), asymmetric.public_key_to_bytes(other)

    def share(self, roster: Roster) -> dict[int, bytes]:
        """Returns a letter to each device. Those to its neighbors hold shares of its mask key."""
        self._advance("share", after=("setup",))
        keys = [key for pair in roster.values() for key in pair]
        if roster.get(self.node) != self.public_keys or len(set(keys)) < len(keys):
            raise Refusal("the round's keys lack this device's own, or repeat one")
        self.roster, self.members = roster, sorted(roster)
        self._narrow(roster)
        own = _private(self.letter_key)
        self.shared_keys = {node: _agree(own, pair[1]) for node, pair in roster.items()}
        self.seed_shares = self._split(self.seed)
        return self._seal(self._view(), self._split(self.mask_key))

    def join(self, letters: Mapping[int, bytes]) -> None:
        """Takes the letters of the devices that shared their keys. It will mask against those."""
        self._advance("mask", after=("share",))
        self._narrow(letters)
        self.key_shares = self._unseal(self._view(), letters)

    def masked(self, update: np.ndarray) -> np.ndarray:
        (levels,) = quantize([update.astype(float)], self.terms.reach, LEVELS)
        others = [node for node in self.members if node != self.node]
        paired = _paired_masks(self.node, self.mask_key, others, self.roster, len(update))
        return levels.astype(_WORD) + _mask(self.seed, len(update)) + paired

    def confirm(self, members: Collection[int]) -> dict[int, bytes]:
        """Returns a letter to each member. Those to its neighbors hold shares of its seed."""
        self._advance("confirm", after=("mask", "confirm"))
        self._narrow(members)
        return self._seal(self._view(self.members), self.seed_shares)

    def unmask(self, letters: Mapping[int, bytes]) -> dict[int, bytes]:
        """Returns one share for each neighbor: of its seed if it is a member, else of its key."""
        self._advance("unmask", after=("confirm",))
        if sorted(letters) != self.members:
            raise Refusal("not every device in the sum has confirmed who is in it")
        lost = {node: share for node, share in self.key_shares.items() if node not in letters}
        return lost | self._unseal(self._view(self.members), letters)

    def _advance(self, stage: Stage, after: tuple[Stage, ...]) -> None:
        if self.stage not in after:
            raise Refusal(f"the stage {stage} cannot follow {self.stage}")
        self.stage = stage

    def _narrow(self, nodes: Collection[int]) -> None:
        members, quorum = set(nodes), self.terms.quorum(len(self.roster))
        if self.node not in members or not members <= set(self.members):
            raise Refusal("the sum lacks this device, or has one that had left it")
        if len(members) < quorum:
            raise Refusal(f"the sum has {len(members)} devices, and needs {quorum}")
        self.members = sorted(members)

    def _view(self, *more: object) -> bytes:
        """What two devices must agree on. With the run in it, no device is in one sum twice."""
        keys = [(node, one.hex(), other.hex()) for node, (one, other) in self.roster.items()]
        return bytes.fromhex(digest(self.run, str(self.terms), sorted(keys), *more))

    def _split(self, secret: bytes) -> dict[int, bytes]:
        """The neighbors are the next devices on a ring, which the round's keys shuffle."""
        size, threshold = self.terms.neighborhood(len(self.roster))
        view = self._view().hex()
        ring = sorted(self.roster, key=lambda node: digest(view, node))
        neighbors = (2 * ring)[ring.index(self.node) :][:size]
        return dict(zip(neighbors, shamir.create_shares(secret, threshold, size), strict=True))

    def _seal(self, view: bytes, shares: Mapping[int, bytes]) -> dict[int, bytes]:
        letters = {}
        for to in self.members:
            text = plaintexts.share_keys_plaintext_concat(self.node, to, view, shares.get(to, b""))
            letters[to] = symmetric_encryption.encrypt(self.shared_keys[to], text)
        return letters

    def _unseal(self, view: bytes, letters: Mapping[int, bytes]) -> dict[int, bytes]:
        shares = {}
        for node, letter in letters.items():
            text = symmetric_encryption.decrypt(self.shared_keys[node], letter)
            sender, receiver, theirs, share = plaintexts.share_keys_plaintext_separate(text)
            if (sender, receiver, theirs) != (node, self.node, view):
                raise Refusal("another device was told something else about this round")
            shares[node] = share
        return {node: share for node, share in shares.items() if share}


@dataclass(frozen=True)
class MaskedSum:
    terms: Terms
    roster: Roster
    joined: Collection[int]
    """The devices that the updates were masked against."""
    masked: Mapping[int, np.ndarray]

    def mean(self, answers: Collection[Mapping[int, bytes]]) -> np.ndarray | None:
        """The mean of the updates, or `None` if the answers hold too few shares of a secret."""
        _, threshold = self.terms.neighborhood(len(self.roster))
        total = np.zeros_like(next(iter(self.masked.values())), _WORD)
        for node in self.joined:
            shares = [each[node] for each in answers if node in each]
            if len(shares) < threshold:
                return None
            secret = shamir.combine_shares(shares[:threshold])
            if node in self.masked:
                total += self.masked[node] - _mask(secret, len(total))
            else:
                total += _paired_masks(node, secret, self.masked, self.roster, len(total))
        levels: np.ndarray = total / len(self.masked)
        return dequantize([levels], self.terms.reach, LEVELS)[0]


def _paired_masks(
    node: int, key: bytes, others: Iterable[int], roster: Roster, size: int
) -> np.ndarray:
    own, total = _private(key), np.zeros(size, _WORD)
    for other in others:
        mask = _mask(base64.urlsafe_b64decode(_agree(own, roster[other][0])), size)
        total += mask if node > other else -mask
    return total


def _mask(key: bytes, size: int) -> np.ndarray:
    """ChaCha20's stream under all 256 bits. A key serves one mask, so the nonce can be fixed."""
    stream = Cipher(algorithms.ChaCha20(key, bytes(16)), mode=None).encryptor()
    return np.frombuffer(stream.update(bytes(size * _WORD.itemsize)), _WORD)


def _private(key: bytes) -> ec.EllipticCurvePrivateKey:
    return ec.derive_private_key(int.from_bytes(key), _CURVE())


def _agree(own: ec.EllipticCurvePrivateKey, public: bytes) -> bytes:
    return symmetric_encryption.generate_shared_key(own, asymmetric.bytes_to_public_key(public))
