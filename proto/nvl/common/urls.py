"""Checking a URL that a person has written."""

from urllib.parse import urlsplit


def check_url(url: str) -> str:
    try:
        parts = urlsplit(url.strip())
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        usable = False
    if not usable or not url.strip().isprintable():
        raise ValueError("not a usable URL; write it like https://host.example/path")
    return url.strip()
