"""`CertificateExpiring`: one alert for each role, since a site's certificates expire together."""

import asyncio
import contextlib
import time
from collections.abc import Mapping

from cryptography import x509

from nvl.common.errors import NvlError
from nvl.common.hostlist import compress
from nvl.common.text import shorten
from nvl.common.tls import read_pem
from nvl.controller.api.access import Access
from nvl.controller.config.settings import Settings
from nvl.controller.store.writer import Writer
from nvl.core.state.alert import AlertName, Severity, alert_key
from nvl.core.state.inputs import RaiseAlert, ResolveAlert
from nvl.core.state.node import natural
from nvl.pki.certificates import Life, leaf_of, life_of

_NAME = AlertName.CERTIFICATE_EXPIRING
_LOOK_SECONDS = 5
_ACTIONS = {
    "agent": "Renewal has not worked. Check those agents' logs, or issue new certificates.",
    "controller": "Replace the controller's certificate. It is read again without a restart.",
    "authority": "Add a new authority to every ca.crt, and then issue every certificate anew.",
}


def _severity(life: Life, now: float) -> Severity | None:
    if now >= life.critical_at:
        return Severity.CRITICAL
    return Severity.WARNING if now >= life.warning_at else None


async def watch(writer: Writer, access: Access, settings: Settings) -> None:
    while True:
        await asyncio.sleep(_LOOK_SECONDS)
        async with writer.reading() as cluster:
            for name in access.lives.keys() - cluster.nodes.keys():
                del access.lives[name]
            # An alert from before a restart stands until the agents have shown their certificates.
            is_early = cluster.now.serving < 60 and len(access.lives) < len(cluster.nodes)
            firing = {key: alert for key, alert in cluster.alerts.items() if alert.name is _NAME}
        with contextlib.suppress(NvlError, ValueError):
            for role, lives in {"agent": access.lives, **_own_lives(settings)}.items():
                old = firing.get(alert_key(_NAME, {"role": role}))
                if new := _alert(role, lives, time.time()):
                    is_same = old and old.annotations["summary"] == new.annotations["summary"]
                    is_worse = old and old.severity is not new.severity is Severity.CRITICAL
                    if not is_same or is_worse:
                        await writer.apply(new)
                elif old and not (role == "agent" and is_early):
                    await writer.apply(ResolveAlert(_NAME, old.subject))


def _own_lives(settings: Settings) -> dict[str, dict[str, Life]]:
    """While a new authority is trusted beside an old one, only the new one's end matters."""
    tls = settings.config.tls
    roots = map(life_of, x509.load_pem_x509_certificates(read_pem(tls.ca)))
    return {
        "controller": {"the controller": life_of(leaf_of(read_pem(tls.cert)))},
        "authority": {"the authority": max(roots, key=lambda life: life.expires_at)},
    }


def _alert(role: str, lives: Mapping[str, Life], now: float) -> RaiseAlert | None:
    found = {name: severity for name, life in lives.items() if (severity := _severity(life, now))}
    if not found:
        return None
    first = time.gmtime(min(lives[name].expires_at for name in found))
    names = sorted(found, key=natural)
    who = shorten(compress(names), 300) if role == "agent" else names[0]
    notes = {
        "summary": f"the certificate of {who} expires at {time.strftime('%F %TZ', first)}",
        "action": _ACTIONS[role],
    }
    severity = Severity.CRITICAL if Severity.CRITICAL in found.values() else Severity.WARNING
    return RaiseAlert(_NAME, {"role": role}, severity, notes)
