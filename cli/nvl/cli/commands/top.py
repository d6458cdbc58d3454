"""`nvlctl top`: poll the controller, and run the live screen in the terminal."""

import contextlib
import math
import os
import re
import select
import shutil
import signal
import sys
import termios
import threading
import tty
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from nvl.cli.arguments import connect, examples, number
from nvl.cli.files.outputs import write_svg
from nvl.cli.render import screen, top_views
from nvl.cli.render.output import Data, Format, Output, emit, line, plain
from nvl.cli.render.top_views import METRICS, Page, Position
from nvl.client import Client
from nvl.common.errors import NvlError
from nvl.proto.v1 import fabric_pb2
from nvl.proto.v1.fabric_pb2_grpc import FabricStub

app = typer.Typer()

_KEY = re.compile(r"\x1b[\[O][0-9;]*[A-Za-z~]|.", re.DOTALL)
_LINE_KEYS = {"j": 1, "\x1b[B": 1, "\x1bOB": 1, "k": -1, "\x1b[A": -1, "\x1bOA": -1}
_PAGE_KEYS = {" ": 1, "\x1b[6~": 1, "b": -1, "\x1b[5~": -1}


@app.command(epilog=examples("nvlctl top", "nvlctl top --page fabric --once"))
def top(
    page: Annotated[
        Page, typer.Option(case_sensitive=False, help="The page to start on.")
    ] = Page.ALL,
    interval: Annotated[float, number("The time between refreshes.", 0.2, 3600, "SECONDS")] = 2,
    once: Annotated[
        bool,
        typer.Option(
            "--once", help="Print one screen and exit. This is the default without a terminal."
        ),
    ] = False,
    svg: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write one screen to this SVG file.")
    ] = None,
    output: Output = Format.TABLE,
) -> None:
    """Watch racks, jobs, spares, incidents and the scale-out network, live."""
    with connect() as client:
        position, seen = Position(page), look(client)
        if not (once or svg or output is Format.JSON) and os.isatty(0) and os.isatty(1):
            _watch(client, seen, position, interval)
            return
    width, height = shutil.get_terminal_size()
    rows, _ = top_views.frame(seen, position, width, height)
    if svg:
        write_svg(svg, screen.svg(rows, width))
    emit(output, seen, lambda _: _print(rows))


def _print(rows: list[screen.Row]) -> None:
    for row in rows:
        line(*row)


def look(client: Client) -> Data:
    heat = {}
    for metric in METRICS:
        kind = fabric_pb2.HeatmapMetric.Value(f"HEATMAP_METRIC_{metric.upper()}")
        request = fabric_pb2.GetHeatmapRequest(metric=kind)
        view = FabricStub(client.channel).GetHeatmap(request)
        rows = {row.name: [None if math.isnan(v) else v for v in row.values] for row in view.rows}
        heat[metric] = {"rails": [*view.rails], "racks": rows}
    return {
        "status": plain(client.status()),
        "racks": plain(client.topology())["racks"],
        "jobs": [*map(plain, client.jobs(brief=True, unfinished=True))],
        "alerts": [*map(plain, client.alerts())],
        "fabric": heat,
    }


def _watch(client: Client, seen: Data, position: Position, interval: float) -> None:
    """A thread does the asking, so that keys work while the controller is slow or away."""
    stopped, drawn = threading.Event(), None

    def refresh() -> None:
        nonlocal seen
        while not stopped.wait(interval):
            try:
                seen = look(client)
            except NvlError as error:
                seen = seen | {"outage": str(error)}
            except ValueError:
                # The channel was closed under a call.
                return

    def forget_screen() -> None:
        nonlocal drawn
        drawn = None

    threading.Thread(target=refresh, daemon=True).start()
    with _whole_screen(forget_screen), contextlib.ExitStack() as stack:
        stack.callback(stopped.set)
        while True:
            size = shutil.get_terminal_size()
            if drawn != (now := (id(seen), position, size)):
                rows, position = top_views.frame(seen, position, *size)
                print(screen.redraw(rows), end="", flush=True)
                drawn = now
            if select.select([0], [], [], 0.1)[0]:
                for key in _KEY.findall(os.read(0, 1024).decode(errors="replace")) or ["q"]:
                    if key in "qQ\x04":
                        return
                    position = _moved(seen, position, key, size.lines)


def _moved(seen: Data, position: Position, key: str, height: int) -> Position:
    pages = [*Page]
    if key == "\t":
        return Position(pages[(pages.index(position.page) + 1) % len(pages)])
    if key in map(str, range(1, len(pages) + 1)):
        return Position(pages[int(key) - 1])
    if key == "m":
        shown = METRICS.index(top_views.shown_metric(seen, position))
        return replace(position, metric=METRICS[(shown + 1) % len(METRICS)])
    lines = _LINE_KEYS.get(key, 0) + _PAGE_KEYS.get(key, 0) * max(1, height - 6)
    return replace(position, scroll=max(0, position.scroll + lines))


@contextlib.contextmanager
def _whole_screen(on_return: Callable[[], None]) -> Iterator[None]:
    """The shell gets its terminal back for as long as Ctrl-Z has us stopped."""
    before = termios.tcgetattr(0)

    def take() -> None:
        tty.setcbreak(0)
        os.write(1, screen.ENTER.encode())

    def give_back() -> None:
        os.write(1, screen.LEAVE.encode())
        termios.tcsetattr(0, termios.TCSADRAIN, before)

    def suspend(*_: object) -> None:
        give_back()
        os.kill(os.getpid(), signal.SIGSTOP)
        take()
        on_return()

    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    signal.signal(signal.SIGTSTP, suspend)
    try:
        take()
        with contextlib.suppress(KeyboardInterrupt):
            yield
    finally:
        give_back()
