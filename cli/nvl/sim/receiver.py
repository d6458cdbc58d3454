"""A webhook receiver on loopback, which keeps what it is sent."""

import json
import threading
from dataclasses import dataclass
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, Self


@dataclass(frozen=True)
class Delivery:
    headers: dict[str, str]
    body: bytes
    #: How it was answered.
    status: int


class Receiver:
    def __init__(self) -> None:
        self.deliveries: list[Delivery] = []
        #: The answer to each request from now on.
        self.status: int = HTTPStatus.OK
        receiver = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self) -> None:
                body, status = self.rfile.read(int(self.headers["Content-Length"])), receiver.status
                receiver.deliveries.append(Delivery(dict(self.headers), body, status))
                self.send_response(status)
                self.send_header("Content-Length", "0")
                self.end_headers()

            def log_message(self, format: str, *args: Any) -> None:
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}/"

    def __enter__(self) -> Self:
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._server.shutdown()
        self._server.server_close()

    def find(self, name: str, status: str = "firing", **labels: str) -> list[dict[str, Any]]:
        """The accepted alerts with this name, this status and at least these labels."""
        return [
            alert
            for delivery in self.deliveries
            if delivery.status < HTTPStatus.MULTIPLE_CHOICES
            for alert in json.loads(delivery.body)["alerts"]
            if alert["status"] == status
            and alert["labels"].items() >= {"alertname": name, **labels}.items()
        ]
