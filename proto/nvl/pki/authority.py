"""The site's certificate authority: creating it, and issuing and renewing certificates."""

import contextlib
import ipaddress
import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Self

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from cryptography.hazmat.primitives.asymmetric.types import CertificatePublicKeyTypes as PublicKey
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from nvl.common.errors import BadInput, NvlError
from nvl.common.files import make_folder, replace_file, sync_folder
from nvl.common.identity import NAME, NAME_RULE, Identity, Role
from nvl.common.keys import key_pem
from nvl.common.text import read_text
from nvl.pki.certificates import Life, life_of

_AUTHORITY_DAYS = 3650
_ISSUED_FILE = "issued.txt"
# A node whose clock is a little behind must not find a new certificate not yet valid.
_BACKDATE = timedelta(hours=1)
_DNS_NAME = re.compile(r"(?=.{1,253}$)[A-Za-z0-9_-]+(\.[A-Za-z0-9_-]+)*")


SigningKey = ec.EllipticCurvePrivateKey | rsa.RSAPrivateKey


@dataclass(frozen=True)
class Authority:
    #: Its own certificate first. If a site's own authority signed that, the rest lead up to it.
    chain: Sequence[x509.Certificate]
    key: SigningKey

    @classmethod
    def create(cls, folder: Path) -> Self:
        if (folder / "ca.key").exists() or (folder / "ca.crt").exists():
            raise NvlError(
                f"{folder} already holds an authority, and a new one would make its certificates "
                "invalid; choose another folder"
            )
        key = ec.generate_private_key(ec.SECP256R1())
        name = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, "nvlctl authority")])
        certificate = (
            _builder(name, name, key.public_key(), datetime.now(UTC), _AUTHORITY_DAYS)
            .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
            .add_extension(_key_usage(signs_certificates=True), critical=True)
            .sign(key, hashes.SHA256())
        )
        make_folder(folder, 0o700)
        replace_file(folder / "ca.key", key_pem(key), durable=True)
        replace_file(folder / "ca.crt", _pem(certificate), mode=0o644, durable=True)
        return cls([certificate], key)

    @classmethod
    def load(cls, folder: Path) -> Self:
        if not (folder / "ca.key").exists():
            raise BadInput(f"{folder} holds no authority; `nvlctl pki init` makes one")
        try:
            chain = x509.load_pem_x509_certificates(_read(folder / "ca.crt"))
            key = serialization.load_pem_private_key(_read(folder / "ca.key"), password=None)
        except (ValueError, TypeError):
            raise BadInput(f"ca.crt or ca.key in {folder} is not unencrypted PEM") from None
        if not isinstance(key, SigningKey):
            raise BadInput(f"ca.key in {folder} is neither an elliptic-curve nor an RSA key")
        if key.public_key() != chain[0].public_key():
            raise BadInput(f"ca.key in {folder} is not the key of the first certificate in ca.crt")
        return cls(chain, key)

    @property
    def fingerprint(self) -> str:
        return self.chain[-1].fingerprint(hashes.SHA256()).hex()

    def issue(
        self,
        identity: Identity,
        folder: Path,
        *,
        days: float,
        hosts: Sequence[str] = (),
        durable: bool = False,
    ) -> x509.Certificate:
        """Write ca.crt, tls.crt and tls.key. `hosts` are the names that a controller goes by."""
        key = ec.generate_private_key(ec.SECP256R1())
        certified = self.certify(identity, key.public_key(), days, hosts)
        if durable:
            make_folder(folder, 0o700)
        folder.mkdir(0o700, parents=True, exist_ok=True)
        replace_file(folder / "tls.key", key_pem(key), durable=durable)
        replace_file(folder / "tls.crt", certified, mode=0o644, durable=durable)
        replace_file(folder / "ca.crt", _pem(self.chain[-1]), mode=0o644, durable=durable)
        return x509.load_pem_x509_certificate(certified)

    def certify(
        self, identity: Identity, key: PublicKey, days: float, hosts: Sequence[str] = ()
    ) -> bytes:
        """In PEM, followed by whatever stands between it and the root."""
        check_name(identity.name)
        # Only a controller can serve, so no stolen node key can pose as one.
        uses, served = [ExtendedKeyUsageOID.CLIENT_AUTH], []
        if identity.role is Role.CONTROLLER:
            uses.append(ExtendedKeyUsageOID.SERVER_AUTH)
            served = [*map(_host, hosts or [identity.name])]
        names = [x509.UniformResourceIdentifier(identity.uri), *served]
        now = datetime.now(UTC)
        subject = x509.Name(
            [
                x509.NameAttribute(NameOID.COMMON_NAME, identity.name),
                x509.NameAttribute(NameOID.DN_QUALIFIER, now.isoformat()),
            ]
        )
        certificate = (
            _builder(subject, self.chain[0].subject, key, now, days)
            .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
            .add_extension(_key_usage(signs_certificates=False), critical=True)
            .add_extension(x509.ExtendedKeyUsage(uses), critical=False)
            .add_extension(x509.SubjectAlternativeName(names), critical=False)
            .add_extension(self._key_identifier(), critical=False)
            .sign(self.key, hashes.SHA256())
        )
        return b"".join(map(_pem, [certificate, *self.chain[:-1]]))

    def renew(self, old: x509.Certificate, identity: Identity, days: float) -> bytes:
        """For the same key and names, so that its holder has only one file to replace.

        It lasts no longer than the old one did, whose end was cut to a whole second.
        """
        life = life_of(old)
        days = min(days, math.ceil(life.expires_at - life.issued_at) / 86400)
        names = old.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
        hosts = [
            *names.get_values_for_type(x509.DNSName),
            *map(str, names.get_values_for_type(x509.IPAddress)),
        ]
        return self.certify(identity, old.public_key(), days, hosts)

    def _key_identifier(self) -> x509.AuthorityKeyIdentifier:
        for extension in self.chain[0].extensions:
            if isinstance(extension.value, x509.SubjectKeyIdentifier):
                return x509.AuthorityKeyIdentifier(extension.value.digest, None, None)
        return x509.AuthorityKeyIdentifier.from_issuer_public_key(self.key.public_key())


def note_issued(folder: Path, lives: Mapping[str, Life]) -> None:
    """Adds to the authority's list, by ROLE/NAME. A controller knows only who has called."""
    with (folder / _ISSUED_FILE).open("a") as file:
        with contextlib.suppress(PermissionError):
            # The controller's user must read it, whoever issues. The folder keeps others out.
            os.fchmod(file.fileno(), 0o644)
        file.write("".join(f"{key} {since} {until}\n" for key, (since, until) in lives.items()))
        file.flush()
        os.fsync(file.fileno())
    sync_folder(folder)


def issued(folder: Path) -> dict[str, Life]:
    """By ROLE/NAME, the latest of what `note_issued` was told."""
    path, lives = folder / _ISSUED_FILE, {}
    for number, line in enumerate(read_text(path, 64 << 20).splitlines() if path.exists() else ()):
        if found := re.fullmatch(r"\s*(\w+/\S+)\s+(\d{1,11}\.?\d*)\s+(\d{1,11}\.?\d*)\s*", line):
            lives[found[1]] = Life(float(found[2]), float(found[3]))
        elif line.strip():
            raise BadInput(f"line {number + 1} of {path} is damaged; delete that line")
    return lives


def keys_left_in(folder: Path) -> list[Path]:
    """The folders under an authority's that still hold a person's key."""
    people = (role for role in Role if role not in (Role.CONTROLLER, Role.AGENT))
    return sorted(key.parent for role in people for key in folder.glob(f"{role}/*/tls.key"))


def check_name(name: str) -> None:
    if not NAME.fullmatch(name):
        raise BadInput(f"{name[:80]!r} cannot be a certificate's name; use {NAME_RULE}")


def tls_table(folder: str) -> dict[str, str]:
    """The `[tls]` table of a config file that uses what `issue` wrote."""
    return {"ca": f"{folder}/ca.crt", "cert": f"{folder}/tls.crt", "key": f"{folder}/tls.key"}


def _builder(
    subject: x509.Name, issuer: x509.Name, key: PublicKey, now: datetime, days: float
) -> x509.CertificateBuilder:
    return (
        x509.CertificateBuilder()
        .subject_name(subject)
        .issuer_name(issuer)
        .public_key(key)
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - _BACKDATE)
        .not_valid_after(now + timedelta(days=days))
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key), critical=False)
    )


def _key_usage(*, signs_certificates: bool) -> x509.KeyUsage:
    return x509.KeyUsage(
        digital_signature=not signs_certificates,
        key_cert_sign=signs_certificates,
        crl_sign=signs_certificates,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        encipher_only=False,
        decipher_only=False,
    )


def _host(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        if not _DNS_NAME.fullmatch(host):
            raise BadInput(f"{host[:80]!r} is neither a host name nor an IP address") from None
        return x509.DNSName(host)


def _read(path: Path) -> bytes:
    return read_text(path, 1 << 20).encode()


def _pem(certificate: x509.Certificate) -> bytes:
    return certificate.public_bytes(serialization.Encoding.PEM)
