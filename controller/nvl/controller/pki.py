"""The site's certificate authority."""

import ipaddress
import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Self

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from nvl.common.errors import BadInput, NvlError
from nvl.common.files import replace_file
from nvl.common.identity import NAME, NAME_RULE, Identity, Role
from nvl.common.text import read_text

_AUTHORITY_DAYS = 3650
# A node whose clock is a little behind must not find a new certificate not yet valid.
_BACKDATE = timedelta(hours=1)
_DNS_NAME = re.compile(r"(?=.{1,253}$)[A-Za-z0-9_-]+(\.[A-Za-z0-9_-]+)*")


@dataclass(frozen=True)
class Authority:
    certificate: x509.Certificate
    key: ec.EllipticCurvePrivateKey

    @classmethod
    def create(cls, folder: Path) -> Self:
        if (folder / "ca.key").exists() or (folder / "ca.crt").exists():
            raise NvlError(
                f"{folder} already holds an authority, and a new one would void its certificates"
            )
        key = ec.generate_private_key(ec.SECP256R1())
        name = _name("nvlctl authority")
        certificate = (
            _builder(name, name, key.public_key(), _AUTHORITY_DAYS)
            .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
            .add_extension(_key_usage(signs_certificates=True), critical=True)
            .sign(key, hashes.SHA256())
        )
        folder.mkdir(0o700, parents=True, exist_ok=True)
        replace_file(folder / "ca.key", _key_pem(key), durable=True)
        replace_file(folder / "ca.crt", _pem(certificate), mode=0o644, durable=True)
        return cls(certificate, key)

    @classmethod
    def load(cls, folder: Path) -> Self:
        if not (folder / "ca.key").exists():
            raise BadInput(f"{folder} holds no authority; `nvlctl pki init` makes one")
        try:
            certificate = x509.load_pem_x509_certificate(_read(folder / "ca.crt"))
            key = serialization.load_pem_private_key(_read(folder / "ca.key"), password=None)
        except (ValueError, TypeError):
            raise BadInput(f"ca.crt or ca.key in {folder} is not unencrypted PEM") from None
        if not isinstance(key, ec.EllipticCurvePrivateKey):
            raise BadInput(f"ca.key in {folder} is not an elliptic-curve key")
        if key.public_key() != certificate.public_key():
            raise BadInput(f"ca.key in {folder} is not the key of ca.crt")
        return cls(certificate, key)

    @property
    def fingerprint(self) -> str:
        return self.certificate.fingerprint(hashes.SHA256()).hex()

    def issue(
        self, identity: Identity, folder: Path, *, days: int, hosts: Sequence[str] = ()
    ) -> x509.Certificate:
        """Write ca.crt, tls.crt and tls.key. `hosts` are the names that a controller goes by."""
        check_name(identity.name)
        key = ec.generate_private_key(ec.SECP256R1())
        # Only a controller can serve, so no stolen node key can pose as one.
        if identity.role is Role.CONTROLLER:
            use, served = ExtendedKeyUsageOID.SERVER_AUTH, [*map(_host, hosts or [identity.name])]
        else:
            use, served = ExtendedKeyUsageOID.CLIENT_AUTH, []
        names = [x509.UniformResourceIdentifier(identity.uri), *served]
        issuer = x509.AuthorityKeyIdentifier.from_issuer_public_key(self.key.public_key())
        certificate = (
            _builder(_name(identity.name), self.certificate.subject, key.public_key(), days)
            .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
            .add_extension(_key_usage(signs_certificates=False), critical=True)
            .add_extension(x509.ExtendedKeyUsage([use]), critical=False)
            .add_extension(x509.SubjectAlternativeName(names), critical=False)
            .add_extension(issuer, critical=False)
            .sign(self.key, hashes.SHA256())
        )
        folder.mkdir(0o700, parents=True, exist_ok=True)
        replace_file(folder / "tls.key", _key_pem(key))
        replace_file(folder / "tls.crt", _pem(certificate), mode=0o644)
        replace_file(folder / "ca.crt", _pem(self.certificate), mode=0o644)
        return certificate


def check_name(name: str) -> None:
    if not NAME.fullmatch(name):
        raise BadInput(f"{name[:80]!r} cannot be a certificate's name; use {NAME_RULE}")


def tls_table(folder: str) -> dict[str, str]:
    """The `[tls]` table of a config file that uses what `issue` wrote."""
    return {"ca": f"{folder}/ca.crt", "cert": f"{folder}/tls.crt", "key": f"{folder}/tls.key"}


def _builder(
    subject: x509.Name, issuer: x509.Name, key: ec.EllipticCurvePublicKey, days: int
) -> x509.CertificateBuilder:
    now = datetime.now(UTC)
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


def _name(common_name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, common_name)])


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


def _key_pem(key: ec.EllipticCurvePrivateKey) -> bytes:
    return key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
