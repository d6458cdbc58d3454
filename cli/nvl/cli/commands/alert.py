"""`nvlctl alert`: list and silence alerts, and test their receivers."""

import contextlib
from collections.abc import Iterator
from typing import Annotated, Any

import typer

from nvl.cli.arguments import connect, duration, examples
from nvl.cli.render.output import Data, Format, Output, age, emit, line, moment, plain, state, table
from nvl.cli.times import start_time
from nvl.common.errors import BadInput, NvlError
from nvl.common.hostlist import compress, expand
from nvl.proto.v1 import alerting_pb2 as pb
from nvl.proto.v1.alerting_pb2_grpc import AlertingStub

app = typer.Typer()

# The controller gives each receiver 20 s for each of two requests.
_TEST_SECONDS = 50


@contextlib.contextmanager
def _alerting() -> Iterator[AlertingStub]:
    with connect() as client:
        yield AlertingStub(client.channel)


@app.command("list", epilog=examples("nvlctl alert list -o json"))
def list_alerts(output: Output = Format.TABLE) -> None:
    """List the alerts that are firing, oldest first."""
    with connect() as client:
        alerts = [plain(alert) for alert in client.alerts()]
    for alert in alerts:
        alert["startsAt"] = alert.pop("starts_at")
    emit(output, alerts, _draw_alerts)


def _draw_alerts(alerts: list[Data]) -> None:
    table(
        ["ALERT", "SEVERITY", "AGE", "INCIDENT", "SUMMARY"],
        [
            (
                alert["labels"]["alertname"],
                state(alert["labels"]["severity"]),
                age(alert["startsAt"]),
                alert["annotations"].get("incident"),
                ". ".join(filter(None, map(alert["annotations"].get, ("summary", "impact"))))
                + " (silenced)" * ("silenced" in alert["annotations"]),
            )
            for alert in alerts
        ],
    )


def _many(flag: str, metavar: str, summary: str) -> Any:
    return typer.Option(flag, metavar=metavar, help=f"{summary} You can repeat this flag.")


@app.command(
    epilog=examples(
        "nvlctl alert silence --rack r003 --for 4h --reason 'coolant loop service'",
        "nvlctl alert silence --name ScaleOutCongestion --label rail=2 --for 30m --reason reroute",
    )
)
def silence(
    seconds: Annotated[float, duration("--for", "How long the silence lasts.")],
    reason: Annotated[
        str,
        typer.Option(
            help="Why you are silencing them. It is shown with the silence and in the event log."
        ),
    ],
    node: Annotated[
        list[str] | None, _many("--node", "NODES", "Match the alerts of these nodes.")
    ] = None,
    rack: Annotated[
        list[str] | None, _many("--rack", "RACK", "Match the alerts of this rack and its nodes.")
    ] = None,
    job: Annotated[
        list[str] | None, _many("--job", "NAME", "Match the alerts of this job.")
    ] = None,
    name: Annotated[
        list[str] | None, _many("--name", "ALERT", "Match the alerts that have this name.")
    ] = None,
    label: Annotated[
        list[str] | None, _many("--label", "KEY=VALUE", "Match the alerts that have this label.")
    ] = None,
    at: Annotated[float | None, start_time("Begin then, and not now.")] = None,
    output: Output = Format.TABLE,
) -> None:
    """Stop sending matching alerts to receivers for a while.

    If you give several different flags, an alert must match all of them.
    """
    request = pb.AddSilenceRequest(seconds=seconds, reason=reason)
    if at is not None:
        request.starts_at.FromSeconds(int(at))
    nodes, racks = ([n for each in lists or () for n in expand(each)] for lists in (node, rack))
    for key, values in (("alertname", name), ("node", nodes), ("rack", racks), ("job", job)):
        if values:
            request.matchers.add(label=key, values=values)
    for pair in label or ():
        key, equals, value = pair.partition("=")
        if not equals:
            raise BadInput(f"--label {pair[:80]!r}: write it as KEY=VALUE, such as rail=2")
        request.matchers.add(label=key.strip(), values=[value.strip()])
    with _alerting() as api:
        emit(output, plain(api.AddSilence(request)), lambda made: _draw_silences([made]))


@app.command(epilog=examples("nvlctl alert silences"))
def silences(output: Output = Format.TABLE) -> None:
    """List the silences that are in force or planned."""
    with _alerting() as api:
        listed = api.ListSilences(pb.ListSilencesRequest()).silences
    emit(output, [*map(plain, listed)], _draw_silences)


def _draw_silences(listed: list[Data]) -> None:
    def spell(matcher: Data) -> str:
        join = compress if matcher["label"] == "node" else ",".join
        return f"{matcher['label']}={join(matcher['values'])}"

    table(
        ["SILENCE", "COVERS", "FROM", "UNTIL", "WHO", "REASON"],
        [
            (
                s["number"],
                " ".join(map(spell, s["matchers"])),
                moment(s["starts_at"]),
                moment(s["ends_at"]),
                s["actor"],
                s["reason"],
            )
            for s in listed
        ],
    )


@app.command(epilog=examples("nvlctl alert unsilence 3"))
def unsilence(
    number: Annotated[int, typer.Argument(min=0, max=2**63, metavar="NUMBER")],
    output: Output = Format.TABLE,
) -> None:
    """End a silence. The alerts that it muted are sent to receivers if they are still firing."""
    with _alerting() as api:
        ended = api.EndSilence(pb.EndSilenceRequest(number=number))
    emit(output, plain(ended), lambda _: line(f"Silence {number} has ended."))


@app.command("test", epilog=examples("nvlctl alert test", "nvlctl alert test pager --critical"))
def try_receivers(
    receivers: Annotated[
        list[str] | None,
        typer.Argument(metavar="[RECEIVER]...", help="The receivers to test. Default: all."),
    ] = None,
    critical: Annotated[
        bool,
        typer.Option("--critical", help="Send the test alert as critical, which may page someone."),
    ] = False,
    output: Output = Format.TABLE,
) -> None:
    """Have the controller send a test alert to its receivers, and show how each answered."""
    request = pb.TestReceiversRequest(receivers=receivers, critical=critical)
    with _alerting() as api:
        results = api.TestReceivers(request, timeout=_TEST_SECONDS).results
    emit(output, [*map(plain, results)], _draw_results)
    if failed := [result.receiver for result in results if not result.delivered]:
        raise NvlError(
            f"the test did not reach {', '.join(failed)}; correct what is shown above, and try "
            "again"
        )


def _draw_results(results: list[Data]) -> None:
    rows = [
        (r["receiver"], r["kind"], state("ok" if r["delivered"] else "failed"), r["problem"])
        for r in results
    ]
    table(["RECEIVER", "KIND", "RESULT", "WHY"], rows)
