"""Receivers behind a proxy. The `receiver` fixture stands for one that takes plain HTTP."""

import asyncio
import base64

import pytest

from nvl.common.errors import BadInput
from nvl.controller.config.http import proxy_from_environment
from nvl.core.state.alert import Alert, AlertName, Severity
from tests.support.free_ports import free_port
from tests.support.waiting import eventually

TEST = Alert(AlertName.TEST, {}, Severity.WARNING, {}, 1e9)


@pytest.fixture(autouse=True)
def _no_proxy_of_the_machines(monkeypatch):
    for name in ("http_proxy", "https_proxy", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)


async def test_alerts_go_through_the_proxy_with_its_login(rig, receiver):
    behind = f"127.0.0.1:{free_port()}"
    proxy = receiver.url.replace("http://", "me:pw@")
    await rig.start([1], webhook={"url": f"http://{behind}/hook", "proxy": proxy})
    await rig.fail("r1-n01")
    await eventually(lambda: receiver.find("NodeFailed"))
    headers = receiver.deliveries[0].headers
    assert headers["Host"] == behind
    assert headers["Proxy-Authorization"] == f"Basic {base64.b64encode(b'me:pw').decode()}"


async def test_a_proxy_that_refuses_a_tunnel_is_named_and_sees_no_token(rig):
    asked = []

    async def refuse(reader, writer):
        asked.append(await reader.readuntil(b"\r\n\r\n"))
        writer.write(b"HTTP/1.1 407 Who are you\r\nContent-Length: 0\r\n\r\n")
        writer.close()

    (rig.folder / "token").write_text("hunter2\n")
    async with await asyncio.start_server(refuse, "127.0.0.1", port := free_port()):
        table = {"kind": "slack", "url": f"https://127.0.0.1:{free_port()}/secret-path"}
        table |= {"token_file": "token", "proxy": f"127.0.0.1:{port}"}
        await rig.start(receivers={"chat": table})
        chat = rig.integrations.receivers["chat"]
        assert await chat.test(TEST) == "its proxy answered HTTP 407"
    assert asked[0].startswith(b"CONNECT 127.0.0.1:")
    assert b"hunter2" not in asked[0]
    assert "cannot connect to its proxy" in await chat.test(TEST)


@pytest.mark.parametrize(
    ("url", "proxy"),
    [
        ("https://hooks.example/a", "http://secure.example:3128"),
        ("http://hooks.example/a", "http://plain.example:3128"),
        ("https://me:pw@alerts.corp.example:9093", None),
        ("http://192.0.2.7:9093", None),
        ("http://localhost:9093", None),
        ("http://[::1]:9093", None),
    ],
)
def test_by_default_the_environment_chooses(rig, monkeypatch, url, proxy):
    monkeypatch.setenv("HTTPS_PROXY", "secure.example:3128")
    monkeypatch.setenv("http_proxy", "http://plain.example:3128")
    monkeypatch.setenv("no_proxy", ".corp.example, 192.0.2.0/24")
    assert rig.config(webhook={"url": url}).webhook.as_receiver().proxy_address() == proxy
    assert not rig.config(webhook={"url": url, "proxy": ""}).webhook.as_receiver().proxy_address()


def test_a_proxy_of_another_kind_is_refused_by_name(rig, monkeypatch):
    with pytest.raises(BadInput, match="not a usable proxy"):
        rig.config(webhook={"url": "https://hooks.example", "proxy": "socks5://proxy.example"})
    monkeypatch.setenv("https_proxy", "socks5://proxy.example")
    with pytest.raises(ValueError, match="https_proxy is not a usable proxy"):
        proxy_from_environment("https://hooks.example")
