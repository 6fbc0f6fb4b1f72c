"""The cryptography under secure aggregation: key agreement, masks, encryption and secret sharing.

A secret is an element of one prime field, in 32 bytes. It serves as a seed or as a private key.
"""

import math
import secrets
from collections.abc import Iterable, Mapping

import numpy as np
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

SECRET_BYTES = 32
WORD = np.dtype("<u8")
"""Sums wrap around in this type, which has room for any number of devices."""
_PRIME, _NONCE_BYTES = 2**255 - 19, 12


def new_secret() -> bytes:
    return secrets.randbelow(_PRIME).to_bytes(SECRET_BYTES)


def public_key(secret: bytes) -> bytes:
    return X25519PrivateKey.from_private_bytes(secret).public_key().public_bytes_raw()


def agreed_keys(secret: bytes, own: int, others: Mapping[int, bytes]) -> dict[int, bytes]:
    """Returns a key for each other device, by X25519. Raises `ValueError` for a bad public key."""
    private, keys = X25519PrivateKey.from_private_bytes(secret), {}
    for node, public in others.items():
        pair = str(sorted((own, node))).encode()
        shared = private.exchange(X25519PublicKey.from_public_bytes(public))
        keys[node] = HKDF(hashes.SHA256(), SECRET_BYTES, salt=None, info=pair).derive(shared)
    return keys


def mask(key: bytes, size: int) -> np.ndarray:
    """Returns ChaCha20's stream. A key serves one mask, so the nonce can be fixed."""
    stream = Cipher(algorithms.ChaCha20(key, bytes(16)), mode=None).encryptor()
    return np.frombuffer(stream.update(bytes(size * WORD.itemsize)), WORD)


def encrypt(key: bytes, text: bytes, context: bytes) -> bytes:
    nonce = secrets.token_bytes(_NONCE_BYTES)
    return nonce + ChaCha20Poly1305(key).encrypt(nonce, text, context)


def decrypt(key: bytes, sealed: bytes, context: bytes) -> bytes | None:
    """Returns `None` if it was altered, or encrypted for another context."""
    try:
        return ChaCha20Poly1305(key).decrypt(sealed[:_NONCE_BYTES], sealed[_NONCE_BYTES:], context)
    except (InvalidTag, ValueError):
        return None


def split(secret: bytes, threshold: int, points: Iterable[int]) -> list[bytes]:
    """Returns a share for each point above 0, by Shamir (1979).

    Flower's own Shamir works in a binary field, in Python, and takes minutes for a round of 500.
    """
    coefficients = [secrets.randbelow(_PRIME) for _ in range(threshold - 1)]
    shares = []
    for point in points:
        value = 0
        for coefficient in (*coefficients, int.from_bytes(secret)):
            value = (value * point + coefficient) % _PRIME
        shares.append(value.to_bytes(SECRET_BYTES))
    return shares


def combine(shares: Mapping[int, bytes]) -> bytes:
    """Returns the secret from its shares by their points, by Lagrange interpolation at 0."""
    product, secret = math.prod(shares), 0
    for point, share in shares.items():
        divisor = point * math.prod(other - point for other in shares if other != point)
        secret += int.from_bytes(share) * product * pow(divisor, -1, _PRIME)
    return (secret % _PRIME).to_bytes(SECRET_BYTES)
