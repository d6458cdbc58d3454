"""What the controller's clients share: URLs, proxies, trust, secrets, and why a request failed."""

import contextlib
import ipaddress
import ssl
import urllib.request
from pathlib import Path
from urllib.parse import urlsplit

import aiohttp

from nvl.common.errors import BadInput
from nvl.common.text import read_text
from nvl.common.urls import check_url


def check_proxy(text: str) -> str:
    """As curl takes it: with no scheme it is `http`."""
    try:
        return check_url(text if "://" in text else f"http://{text.strip()}")
    except ValueError:
        raise ValueError("not a usable proxy; write it like http://proxy.example:3128") from None


def proxy_from_environment(url: str) -> str | None:
    """By `https_proxy`, `http_proxy` and `no_proxy`. aiohttp's own way also sends ~/.netrc."""
    parts, proxies = urlsplit(url), urllib.request.getproxies_environment()
    host, networks = parts.hostname or "", ["127.0.0.0/8", "::1", *proxies.get("no", "").split(",")]
    for network in networks:
        with contextlib.suppress(ValueError):
            if ipaddress.ip_address(host) in ipaddress.ip_network(network.strip(), strict=False):
                return None
    where = parts.netloc.rpartition("@")[2]
    if parts.scheme not in proxies or host == "localhost" or urllib.request.proxy_bypass(where):
        return None
    try:
        return check_proxy(proxies[parts.scheme])
    except ValueError as error:
        raise ValueError(f"{parts.scheme}_proxy is {error}") from None


def verifying_context(ca_file: Path | None) -> ssl.SSLContext:
    try:
        return ssl.create_default_context(cafile=ca_file)
    except ssl.SSLError:
        raise ValueError(f"ca_file {ca_file} holds no PEM certificate") from None


def load_certificate(context: ssl.SSLContext, cert: Path | None, key: Path | None) -> None:
    if not (cert and key):
        raise ValueError("TLS needs both cert_file and key_file")
    try:
        context.load_cert_chain(cert, key, password="")
    except ssl.SSLError:
        raise ValueError(f"key_file {key} is not the unencrypted PEM key of {cert}") from None


def read_login(path: Path) -> str:
    """As USER:PASSWORD. Raises ValueError."""
    try:
        login = read_text(path, 4096).strip()
    except BadInput as error:
        raise ValueError(str(error)) from None
    if not all(login.partition(":")) or "\n" in login:
        raise ValueError(f"credentials_file {path} must hold one line, USER:PASSWORD")
    return login


def check_encrypted(url: str) -> str:
    """For a URL that a login is sent to."""
    if not url.lower().startswith("https://"):
        raise ValueError("it must start with https://, since the login is sent to it")
    return url


def read_secret(key: str, path: Path) -> str:
    """The one line of the file that the config's `key` names. Raises ValueError."""
    try:
        secret = read_text(path, 16384).strip()
    except BadInput as error:
        raise ValueError(f"{key}: {error}") from None
    if not secret or not secret.isprintable():
        raise ValueError(f"{key} {path} must hold one line of text")
    return secret


#: What a request can raise. TimeoutError is an OSError.
REQUEST_ERRORS = (aiohttp.ClientError, OSError, ValueError)


def why_failed(error: Exception, timeout_seconds: float) -> str:
    if isinstance(error, TimeoutError):
        return f"it gave no answer in {timeout_seconds:g} s"
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        cause = getattr(error.certificate_error, "verify_message", "it cannot be verified")
        return f"the certificate of {error.host} is not trusted: {cause}"
    if isinstance(error, aiohttp.ClientHttpProxyError):
        return f"its proxy answered HTTP {error.status}"
    if isinstance(error, aiohttp.ClientProxyConnectionError):
        return f"cannot connect to its proxy {error.host}:{error.port}: {error.os_error}"
    if isinstance(error, aiohttp.ClientConnectorError):
        return f"cannot connect to {error.host}:{error.port}: {error.os_error}"
    # The error's own text may quote the URL, which often holds a token.
    return type(error).__name__
