"""Secure aggregation: the actively secure protocol of Bonawitz et al. (2017, figure 4).

A device adds a mask of its own to its update, and one for every other device, which cancels in the
sum. The server removes the own masks of the survivors and the paired masks of the lost devices,
from shares that were dealt before any training.

A device confirms one list of survivors, and gives out shares only if a quorum confirmed the same.
Any two quorums have an honest device in common, so a round has one such list. Each honest device
that confirmed it has masked against the whole list, and each other device against one of those. So
a sum can be opened only if it holds them all: a quorum, less the colluders.

We depart from the paper twice. Only a device's neighbors hold shares of its secrets. And a
confirmation is not signed once, but authenticated for each receiver under the round's signed keys.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Literal

import numpy as np
from flwr.app import ConfigRecord, Message
from flwr.common.secure_aggregation.quantization import dequantize, quantize
from pydantic import BaseModel, ConfigDict, Field
from scipy.stats import hypergeom

from fedasr.defenses.after_training import LEVELS, LocalDp
from fedasr.defenses.enrollment import Credentials
from fedasr.defenses.specs import Defenses
from fedasr.errors import InputError, Refusal
from fedasr.flower import primitives
from fedasr.flower.primitives import SECRET_BYTES, WORD, agreed_keys, mask, new_secret
from fedasr.models.weights import Sends
from fedasr.storage.digests import digest

FEWEST_NEIGHBORS = 101
_HALTED = 0.001
"""The share of rounds in which some neighborhood may lose too many devices."""
PACKET, MASKED = "fedasr-protocol", "masked"
Stage = Literal["setup", "share", "mask", "confirm", "unmask"]


class _Record(BaseModel):
    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    def as_record(self) -> ConfigRecord:
        return ConfigRecord({"json": self.model_dump_json(exclude_defaults=True)})


class Keys(_Record):
    """These are a device's public keys for one round. An enrolled device signs them."""

    mask: bytes
    cipher: bytes
    certificate: bytes = b""
    signature: bytes = b""


Roster = dict[int, Keys]


class Packet(_Record):
    """A packet passes between the server and a device. Each stage fills the fields it needs."""

    stage: Stage
    terms: str = ""
    roster: Roster = {}
    sealed: dict[int, bytes] = {}
    """Encrypted from one device to another, and listed by the other end."""
    members: list[int] = []
    shares: dict[int, bytes] = {}
    sends: Sends | None = None
    """In every answer of a device, and only there."""
    names: list[str] = []
    ties: dict[str, str] = {}
    """These two say which arrays a masked update holds, as in `GlobalArrays`."""

    @classmethod
    def read(cls, message: Message) -> "Packet":
        try:
            return cls.model_validate_json(str(message.content.config_records[PACKET]["json"]))
        except (KeyError, ValueError):
            raise Refusal("it is no part of fedasr.SecureAggregation with secure_mod") from None


class Terms(_Record):
    """The terms are what the spec fixes about a sum. A device joins only under its own terms."""

    spec: str
    cohort: int
    colluders: int
    enrolled: bool
    reach: float

    @classmethod
    def of(cls, defenses: Defenses) -> "Terms":
        noisy = [stage.defense for stage in defenses.stages if isinstance(stage.defense, LocalDp)]
        if noisy[-1].is_rounded_away:
            raise InputError(f"{defenses.spec}: secure aggregation would round this noise away.")
        return cls(
            spec=defenses.privacy_spec,
            cohort=defenses.smallest_sum,
            colluders=defenses.colluders,
            enrolled=defenses.enrolled,
            reach=noisy[-1].reach,
        )

    def majority(self, devices: int) -> int:
        """Any two groups of this size among so many devices have an honest one in common."""
        return (devices + self.colluders) // 2 + 1

    def quorum(self, devices: int) -> int:
        """Returns the fewest devices that a sum may hold, in a round that began with so many."""
        return max(self.cohort, self.majority(devices))

    def neighborhood(self, devices: int) -> tuple[int, int]:
        """Returns how many devices hold a share of each secret, and how many shares recover it."""
        # Some are always lost after the quorum, and to outlast half would take the whole round.
        lost = min(max(devices - self.quorum(devices), devices // 10), devices // 3)
        for size in range(FEWEST_NEIGHBORS, devices, 20):
            if devices * hypergeom.sf(size - self.majority(size), devices, lost, size) < _HALTED:
                return size, self.majority(size)
        return devices, self.majority(devices)


class Member(_Record):
    """A member is one device's side of one round. It raises where the server asks for too much."""

    node: int
    run: int
    terms: Terms
    stage: Stage = "setup"
    mask_key: bytes = Field(default_factory=new_secret)
    cipher_key: bytes = Field(default_factory=new_secret)
    seed: bytes = Field(default_factory=new_secret)
    roster: Roster = {}
    cipher_keys: dict[int, bytes] = {}
    members: list[int] = []
    held: dict[int, bytes] = {}
    """For each neighbor, a share of its seed and then one of its mask key."""

    def advertise(self, credentials: Credentials | None) -> Keys:
        public = map(primitives.public_key, (self.mask_key, self.cipher_key))
        keys = Keys(mask=next(public), cipher=next(public))
        if credentials:
            keys.certificate, keys.signature = credentials.sign(self._statement(self.node, keys))
        return keys

    def share(self, roster: Roster, credentials: Credentials | None) -> dict[int, bytes]:
        """Returns a message to each device. Those to its neighbors hold shares of both secrets."""
        self._advance("share", after="setup")
        counted = self._enrolled(roster, credentials) if credentials else roster
        self.roster = {n: Keys(mask=keys.mask, cipher=keys.cipher) for n, keys in counted.items()}
        if self.roster.get(self.node) != self.advertise(None):
            raise Refusal("the round lacks this device's keys, or its certificate is not valid")
        self.members = ring = sorted(self.roster)
        self._narrow(ring)
        theirs = {node: keys.cipher for node, keys in self.roster.items()}
        self.cipher_keys = agreed_keys(self.cipher_key, self.node, theirs)
        size, threshold = self.terms.neighborhood(len(ring))
        places = [(ring.index(self.node) + step) % len(ring) for step in range(size)]
        points = [place + 1 for place in places]
        seeds, keys = (primitives.split(s, threshold, points) for s in (self.seed, self.mask_key))
        shares = {ring[p]: seed + key for p, seed, key in zip(places, seeds, keys, strict=True)}
        return self._seal(self._view(), shares)

    def join(self, sealed: Mapping[int, bytes]) -> None:
        """Takes the messages of the devices that shared their secrets, and masks against those."""
        self._advance("mask", after="share")
        self._narrow(sealed)
        opened = self._unseal(self._view(), sealed)
        if len(opened) < len(sealed):
            raise Refusal("another device was told of another round, or its message was altered")
        self.held = {node: shares for node, shares in opened.items() if shares}

    def masked(self, update: np.ndarray) -> np.ndarray:
        (levels,) = quantize([update.astype(float)], self.terms.reach, LEVELS)
        others = {node: self.roster[node] for node in self.members if node != self.node}
        paired = paired_masks(self.node, self.mask_key, others, len(update))
        return levels.astype(WORD) + mask(self.seed, len(update)) + paired

    def confirm(self, survivors: Collection[int]) -> dict[int, bytes]:
        """Returns a confirmation of this list to each device on it."""
        self._advance("confirm", after="mask")
        self._narrow(survivors)
        return self._seal(self._view(self.members), {})

    def unmask(self, confirmations: Mapping[int, bytes]) -> dict[int, bytes]:
        """Returns one share for each neighbor: of its seed if it survived, else of its mask key."""
        self._advance("unmask", after="confirm")
        count = len(self._unseal(self._view(self.members), confirmations))
        if count < (quorum := self.terms.quorum(len(self.roster))):
            raise Refusal(f"{count} devices have confirmed who is in the sum, and not {quorum}")
        return {
            node: shares[:SECRET_BYTES] if node in self.members else shares[SECRET_BYTES:]
            for node, shares in self.held.items()
        }

    def _enrolled(self, roster: Roster, credentials: Credentials) -> Roster:
        """Leaves out who the authority has not certified. One certified key counts once."""
        nodes: dict[bytes, int] = {}
        for node, keys in sorted(roster.items()):
            statement = self._statement(node, keys)
            if signer := credentials.signer(keys.certificate, keys.signature, statement):
                nodes.setdefault(signer, node)
        return {node: roster[node] for node in nodes.values()}

    def _statement(self, node: int, keys: Keys) -> bytes:
        signed = self.run, self.terms.spec, node, keys.mask.hex(), keys.cipher.hex()
        return digest("fedasr round keys", *signed).encode()

    def _advance(self, stage: Stage, after: Stage) -> None:
        if self.stage != after:
            raise Refusal(f"the stage {stage} cannot follow {self.stage}")
        self.stage = stage

    def _narrow(self, nodes: Collection[int]) -> None:
        members, quorum = set(nodes), self.terms.quorum(len(self.roster))
        if self.node not in members or not members <= set(self.members):
            raise Refusal("the sum lacks this device, or has one that had left it")
        if len(members) < quorum:
            kind = "enrolled devices" if self.terms.enrolled else "devices"
            raise Refusal(f"the sum has {len(members)} {kind}, and needs {quorum}")
        self.members = sorted(members)

    def _view(self, *more: object) -> str:
        """What two devices must agree on. With the run in it, no device is in one sum twice."""
        keys = [(node, each.mask.hex(), each.cipher.hex()) for node, each in self.roster.items()]
        return digest(self.run, self.terms.spec, sorted(keys), *more)

    def _seal(self, view: str, texts: Mapping[int, bytes]) -> dict[int, bytes]:
        sealed = {}
        for to in self.members:
            context = f"{view} {self.node} {to}".encode()
            sealed[to] = primitives.encrypt(self.cipher_keys[to], texts.get(to, b""), context)
        return sealed

    def _unseal(self, view: str, sealed: Mapping[int, bytes]) -> dict[int, bytes]:
        """Returns what members with the same view have sent to this device, and nothing else."""
        texts = {}
        for node in sealed.keys() & self.members:
            context = f"{view} {node} {self.node}".encode()
            texts[node] = primitives.decrypt(self.cipher_keys[node], sealed[node], context)
        return {node: text for node, text in texts.items() if text is not None}


@dataclass(frozen=True)
class MaskedSum:
    terms: Terms
    roster: Roster
    joined: Collection[int]
    """The devices that the updates were masked against."""
    masked: Mapping[int, np.ndarray]

    def mean(self, answers: Mapping[int, Mapping[int, bytes]]) -> np.ndarray:
        """Returns the mean of the updates, from each device's shares. Raises where it cannot."""
        _, threshold = self.terms.neighborhood(len(self.roster))
        points = {node: place + 1 for place, node in enumerate(sorted(self.roster))}
        survivors = {node: self.roster[node] for node in self.masked}
        total = np.zeros_like(next(iter(self.masked.values())))
        for node in self.joined:
            found = ((points[by], held[node]) for by, held in answers.items() if node in held)
            if len(shares := dict(islice(found, threshold))) < threshold:
                raise Refusal("too few of a device's neighbors were left to remove its masks")
            secret = primitives.combine(shares)
            if node in self.masked:
                total += self.masked[node] - mask(secret, len(total))
            else:
                total += paired_masks(node, secret, survivors, len(total))
        levels: np.ndarray = total / len(self.masked)
        if levels.max() > LEVELS:
            raise Refusal("the masks do not cancel, so a device sent a wrong update or share")
        return dequantize([levels], self.terms.reach, LEVELS)[0]


def paired_masks(node: int, key: bytes, others: Roster, size: int) -> np.ndarray:
    total = np.zeros(size, WORD)
    for other, pair in agreed_keys(key, node, {n: keys.mask for n, keys in others.items()}).items():
        total += mask(pair, size) if node > other else -mask(pair, size)
    return total
