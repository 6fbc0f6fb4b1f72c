"""X.509 certificates for devices, from an authority that is not the server's operator."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any, Self

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, PrivateFormat, PublicFormat

from fedasr.errors import InputError, failing_as
from fedasr.storage.files import check_writable, write_private

AUTHORITY, DEVICE = "authority", "device"
"""Each has a NAME.pem and a NAME.key. A device's folder also pins the authority's NAME.pem."""
_SIGNATURE = ec.ECDSA(hashes.SHA256())
_AUTHORITY_DAYS, _CLOCK_SKEW = 3650, timedelta(days=1)
_UNREADABLE = OSError, ValueError, TypeError, UnsupportedAlgorithm, x509.InvalidVersion


@dataclass(frozen=True)
class Credentials:
    """These are a key, its certificate, and the certificate of the authority that it trusts."""

    key: ec.EllipticCurvePrivateKey
    certificate: x509.Certificate
    authority: x509.Certificate

    @classmethod
    def new_authority(cls) -> Self:
        key = ec.generate_private_key(ec.SECP256R1())
        own = _certificate(key, None, _AUTHORITY_DAYS)
        return cls(key, own, own)

    def issue(self, days: int, key: ec.EllipticCurvePrivateKey | None = None) -> "Credentials":
        key = key or ec.generate_private_key(ec.SECP256R1())
        return Credentials(key, _certificate(key, self, days), self.certificate)

    @classmethod
    def read(cls, folder: Path, name: str) -> Self:
        with failing_as(f"{folder} holds no {name}'s key", *_UNREADABLE):
            key = serialization.load_pem_private_key((folder / f"{name}.key").read_bytes(), None)
            own, authority = (
                x509.load_pem_x509_certificate((folder / f"{each}.pem").read_bytes())
                for each in (name, AUTHORITY)
            )
        if not isinstance(key, ec.EllipticCurvePrivateKey):
            raise InputError(f"{folder / name}.key has to be an elliptic-curve key, such as P-256.")
        return cls(key, own, authority)

    def write(self, folder: Path, name: str) -> None:
        plain = serialization.NoEncryption()
        files = {
            f"{name}.key": self.key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, plain),
            f"{name}.pem": self.certificate.public_bytes(Encoding.PEM),
            f"{AUTHORITY}.pem": self.authority.public_bytes(Encoding.PEM),
        }
        for file, content in files.items():
            write_private(folder / file, content, durable=True)

    def sign(self, statement: bytes) -> tuple[bytes, bytes]:
        """Returns the certificate and the signature."""
        return self.certificate.public_bytes(Encoding.DER), self.key.sign(statement, _SIGNATURE)

    def signer(self, certificate: bytes, signature: bytes, statement: bytes) -> bytes | None:
        """Returns the key of the enrolled device that signed this, or `None` if none did.

        The key names the device: a certificate can be renewed, or encoded in another way.
        """
        try:
            theirs = x509.load_der_x509_certificate(certificate)
            theirs.verify_directly_issued_by(self.authority)
            key: Any = theirs.public_key()
            key.verify(signature, statement, _SIGNATURE)
        except (InvalidSignature, AttributeError, *_UNREADABLE):
            return None
        chain, now = (theirs, self.authority), datetime.now(UTC)
        if not all(each.not_valid_before_utc <= now <= each.not_valid_after_utc for each in chain):
            return None
        return bytes(key.public_bytes(Encoding.DER, PublicFormat.SubjectPublicKeyInfo))


def enroll(folder: Path, devices: Sequence[Path], days: int) -> None:
    """Makes the authority unless it exists. A device that has a key keeps it, so it counts once."""
    for each in (folder, *devices):
        check_writable(each, "A certificate")
    if inside := [each for each in devices if folder.resolve().is_relative_to(each.resolve())]:
        raise InputError(f"{inside[0]} would hold the authority's key, which no device may have.")
    is_new = not any(folder.glob(f"{AUTHORITY}.*"))
    authority = Credentials.new_authority() if is_new else Credentials.read(folder, AUTHORITY)
    keys = {}
    for device in devices:
        if any(any(device.glob(f"{name}.*")) for name in (AUTHORITY, DEVICE)):
            if (earlier := Credentials.read(device, DEVICE)).authority != authority.certificate:
                raise InputError(f"{device} is enrolled with another authority than {folder}.")
            keys[device] = earlier.key
    if is_new:
        authority.write(folder, AUTHORITY)
    for device in devices:
        authority.issue(days, keys.get(device)).write(device, DEVICE)


def _certificate(
    key: ec.EllipticCurvePrivateKey, issuer: Credentials | None, days: int
) -> x509.Certificate:
    """The other devices of a round see it, so its subject says nothing of the owner."""
    public, now = key.public_key(), datetime.now(UTC)
    serial = x509.SubjectKeyIdentifier.from_public_key(public).digest.hex()
    name = x509.Name.from_rfc4514_string(f"CN=fedasr {DEVICE if issuer else AUTHORITY} {serial}")
    return (
        x509.CertificateBuilder()
        .subject_name(name)
        .issuer_name(issuer.certificate.subject if issuer else name)
        .public_key(public)
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - _CLOCK_SKEW)
        .not_valid_after(now + timedelta(days))
        .add_extension(x509.BasicConstraints(not issuer, None if issuer else 0), critical=True)
        .sign(issuer.key if issuer else key, hashes.SHA256())
    )
