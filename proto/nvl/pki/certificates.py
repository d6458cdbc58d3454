"""When a certificate was issued, when it expires, and when it is due to be renewed."""

import functools
from datetime import datetime
from typing import NamedTuple

from cryptography import x509
from cryptography.x509.oid import NameOID

from nvl.common.identity import Identity, identify

_DAY_SECONDS = 86400


class Life(NamedTuple):
    """In Unix seconds."""

    issued_at: float
    expires_at: float

    def last(self, share: float) -> float:
        """When only that share of it is left."""
        return self.expires_at - share * (self.expires_at - self.issued_at)

    @property
    def renew_at(self) -> float:
        return self.last(1 / 3)

    @property
    def warning_at(self) -> float:
        """Renewal is due before this, so a certificate that gets here has not been renewed."""
        return max(self.expires_at - 30 * _DAY_SECONDS, self.last(1 / 4))

    @property
    def critical_at(self) -> float:
        return max(self.expires_at - 3 * _DAY_SECONDS, self.last(1 / 10))


@functools.lru_cache(maxsize=256)
def leaf_of(pem: bytes) -> x509.Certificate:
    return x509.load_pem_x509_certificates(pem)[0]


def life_of(certificate: x509.Certificate) -> Life:
    """Ours are backdated, and so carry the true time of their issue as a qualifier."""
    issued = certificate.not_valid_before_utc
    for qualifier in certificate.subject.get_attributes_for_oid(NameOID.DN_QUALIFIER):
        try:
            issued = datetime.fromisoformat(str(qualifier.value))
        except ValueError:
            continue
    return Life(issued.timestamp(), certificate.not_valid_after_utc.timestamp())


def identity_of(certificate: x509.Certificate) -> Identity | None:
    try:
        names = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    except x509.ExtensionNotFound:
        return None
    return identify(names.get_values_for_type(x509.UniformResourceIdentifier))


def common_name(certificate: x509.Certificate) -> str:
    names = certificate.subject.get_attributes_for_oid(NameOID.COMMON_NAME)
    return str(names[0].value) if names else "controller"
