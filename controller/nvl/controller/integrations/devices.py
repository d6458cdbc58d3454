"""Requests to a device that has a login, such as a switch tray or a BMC."""

import asyncio
import base64
import time
from collections.abc import Callable
from http import HTTPStatus
from pathlib import Path
from typing import TypeVar

import aiohttp
from pydantic import TypeAdapter, ValidationError

from nvl.common.text import printable, shorten
from nvl.controller.config.http import REQUEST_ERRORS, read_login, verifying_context, why_failed

T = TypeVar("T")

MAX_ANSWER_BYTES = 8 << 20
# A device locks an account after a few bad logins.
_REFUSED_SECONDS = 900
_PIECE_BYTES = 64 << 10


class DeviceError(Exception):
    """Its text is a clause such as "it refused the login", and never has the login in it."""

    def __init__(self, cause: str, status: int = 0) -> None:
        super().__init__(cause)
        self.status = status


def bad_answer(error: ValueError) -> DeviceError:
    return DeviceError(f"its answer cannot be parsed: {error}")


def quote(text: str) -> str:
    return shorten(printable(text), 200)


def parse(shape: TypeAdapter[T], body: bytes) -> T:
    """Raises ValueError."""
    try:
        return shape.validate_json(body)
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"]))
        raise ValueError(quote(f"{where}: {first['msg']}" if where else first["msg"])) from None


def new_session(ca_file: Path | None, timeout_seconds: float) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(ssl=verifying_context(ca_file), limit=0),
        timeout=aiohttp.ClientTimeout(total=timeout_seconds),
    )


class Device:
    """Its methods raise DeviceError."""

    def __init__(self, credentials_file: Path) -> None:
        self._credentials_file = credentials_file
        self._refused = ("", 0.0)

    async def ask(self, session: aiohttp.ClientSession, url: str, post: object = None) -> bytes:
        """With `post`, that is sent as JSON."""
        try:
            login = read_login(self._credentials_file)
        except ValueError as error:
            raise DeviceError(str(error)) from None
        body = bytearray()
        if login != self._refused[0] or time.monotonic() >= self._refused[1]:
            try:
                await stream(session, url, body.extend, MAX_ANSWER_BYTES, login, post)
                return bytes(body)
            except DeviceError as error:
                if error.status != HTTPStatus.UNAUTHORIZED:
                    raise
                self._refused = login, time.monotonic() + _REFUSED_SECONDS
        raise DeviceError("it refused the login")


async def stream(
    session: aiohttp.ClientSession,
    url: str,
    take: Callable[[bytes], None],
    most_bytes: int,
    login: str = "",
    post: object = None,
) -> None:
    """Hands the answer to `take` as it arrives, which may refuse it with a ValueError."""
    headers = {"Authorization": f"Basic {base64.b64encode(login.encode()).decode()}"}
    method, good = ("GET", [200]) if post is None else ("POST", [200, 202, 204])
    try:
        async with session.request(
            method, url, headers=headers if login else {}, json=post, allow_redirects=False
        ) as response:
            if response.status not in good:
                raise DeviceError(f"it answered HTTP {response.status}", response.status)
            size = 0
            async for piece in response.content.iter_chunked(_PIECE_BYTES):
                if (size := size + len(piece)) > most_bytes:
                    raise DeviceError(f"its answer is over {most_bytes >> 20} MiB")
                try:
                    take(piece)
                except ValueError as error:
                    raise bad_answer(error) from None
                # Pieces that have already arrived would otherwise keep the controller waiting.
                await asyncio.sleep(0)
    except REQUEST_ERRORS as error:
        raise DeviceError(why_failed(error, session.timeout.total or 0)) from None
