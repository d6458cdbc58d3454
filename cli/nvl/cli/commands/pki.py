"""`nvlctl pki`: create the certificate authority, and manage its certificates."""

import time
from pathlib import Path
from typing import Annotated

import tomli_w
import typer

from nvl.cli.arguments import Nodes, connect, duration, examples
from nvl.cli.render.output import (
    Data,
    Format,
    Output,
    emit,
    fields,
    line,
    moment,
    note,
    plain,
    state,
    table,
)
from nvl.common.config import as_list, with_port
from nvl.common.errors import BadInput, NvlError
from nvl.common.files import replace_file
from nvl.common.hostlist import compress, expand
from nvl.common.identity import Identity, Role
from nvl.pki.authority import Authority, check_name, issued, note_issued, tls_table
from nvl.pki.certificates import life_of
from nvl.pki.holders import holder_state
from nvl.proto.v1 import access_pb2 as pb
from nvl.proto.v1.access_pb2_grpc import AccessStub

app = typer.Typer()

Folder = Annotated[
    Path, typer.Option("--dir", metavar="DIR", help="The folder of the certificate authority.")
]


@app.command(epilog=examples("nvlctl pki init --dir pki"))
def init(folder: Folder, output: Output = Format.TABLE) -> None:
    """Create a certificate authority. Whoever can read its key controls the cluster."""
    made = {"dir": str(folder), "fingerprint": Authority.create(folder).fingerprint}
    emit(output, made, lambda _: fields(("Authority", folder), ("SHA-256", made["fingerprint"])))


@app.command(
    epilog=examples(
        "nvlctl pki issue controller ctl1 --dir pki --host ctl1.example --host 10.0.0.5",
        "nvlctl pki issue agent r001-n[01-18] --dir pki",
        "nvlctl pki issue operator alice --dir pki --controller ctl1.example --out alice",
    )
)
def issue(
    role: Annotated[
        Role,
        typer.Argument(case_sensitive=False, metavar="ROLE", help=f"One of {', '.join(Role)}."),
    ],
    names: Annotated[
        str,
        typer.Argument(metavar="NAMES", help="The names of nodes or Unix users, as a hostlist."),
    ],
    folder: Folder,
    host: Annotated[
        list[str] | None,
        typer.Option(
            help="A host name or address at which clients reach the controller. Default: NAMES."
        ),
    ] = None,
    controller: Annotated[
        str | None,
        typer.Option(
            metavar="HOSTS",
            help="For a person, also write an nvlctl.toml that names these controllers.",
        ),
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="FOLDER",
            help="Write the files to this folder, and leave no key under DIR. It takes one name "
            "only.",
        ),
    ] = None,
    days: Annotated[
        int, typer.Option(min=1, max=3650, help="How many days the certificate is valid for.")
    ] = 365,
    force: Annotated[bool, typer.Option("--force", help="Replace earlier certificates.")] = False,
    output: Output = Format.TABLE,
) -> None:
    """Issue a certificate for each name.

    Each gets the files ca.crt, tls.crt and tls.key, in DIR/ROLE/NAME.
    """
    if host and role is not Role.CONTROLLER:
        raise BadInput("--host is only for the role controller")
    if controller and role in (Role.CONTROLLER, Role.AGENT):
        raise BadInput("--controller is only for the roles of people")
    try:
        addresses = [with_port(address) for address in as_list(controller or "")]
        client = addresses and {"controller": addresses, "tls": tls_table(".")}
    except ValueError as error:
        raise BadInput(f"--controller: {error}") from None
    authority = Authority.load(folder)
    targets = {name: out or folder / role / name for name in _holders(names)}
    if out and len(targets) > 1:
        raise BadInput("--out takes one name's files; issue them one at a time")
    if out and (out / "ca.key").exists():
        raise BadInput(f"--out: {out} holds an authority; choose another folder")
    written = ["tls.key", "tls.crt", "ca.crt", *["nvlctl.toml"] * bool(client)]
    for path in (target / file for target in targets.values() for file in written):
        if path.exists() and not force:
            raise NvlError(f"{path} exists already; --force replaces it")
    issued, lives = [], {}
    for name, target in targets.items():
        who = Identity(role, name)
        certificate = authority.issue(who, target, days=days, hosts=host or (), durable=True)
        lives[who.key] = life_of(certificate)
        if client:
            config = tomli_w.dumps(client).encode()
            replace_file(target / "nvlctl.toml", config, mode=0o644, durable=True)
        expires = f"{certificate.not_valid_after_utc:%Y-%m-%dT%H:%M:%SZ}"
        issued.append({"role": role, "name": name, "expires_at": expires, "dir": str(target)})
    try:
        note_issued(folder, lives)
    except OSError as error:
        note(
            f"Cannot record these certificates in {folder}: {error.strerror}. `nvlctl pki list` "
            "will show each one only after its holder has connected."
        )
    emit(output, issued, _draw_issued)
    if not out and output is Format.TABLE:
        note("Move each folder to its holder: whoever can read a copy can act as them.")


def _holders(hostlist: str) -> list[str]:
    """Without brackets it is plain names, and a bad one is no fault of the notation."""
    names = hostlist.replace(",", " ").split()
    if "[" in hostlist or not names:
        names = expand(hostlist)
    for name in names:
        check_name(name)
    return names


def _draw_issued(issued: list[Data]) -> None:
    table(["ROLE", "NAME", "EXPIRES", "FOLDER"], [list(entry.values()) for entry in issued])


@app.command("list", epilog=examples("nvlctl pki list", "nvlctl pki list --dir pki -o json"))
def list_holders(
    folder: Annotated[
        Path | None,
        typer.Option(
            "--dir",
            metavar="DIR",
            help="Also list what the authority in this folder has issued. Use it if the "
            "controller has no copy of the authority.",
        ),
    ] = None,
    output: Output = Format.TABLE,
) -> None:
    """List who has access, in which role and until when, and who has been revoked."""
    if folder and not (folder / "ca.crt").exists():
        raise BadInput(f"{folder} holds no authority; `nvlctl pki init` makes one")
    with connect() as client:
        listed = [*AccessStub(client.channel).ListHolders(pb.ListHoldersRequest()).holders]
    if folder := folder or (client.config.sim.dir / "pki" if client.config.sim else None):
        listed = _with_issued(listed, folder)
    emit(output, [*map(plain, listed)], _draw_holders)


def _with_issued(listed: list[pb.Holder], folder: Path) -> list[pb.Holder]:
    """Add the certificates that the authority has issued since each holder last called."""
    views = {f"{view.role}/{view.name}": view for view in listed}
    for key, life in issued(folder).items():
        role, _, name = key.partition("/")
        view = views.get(key) or pb.Holder(role=role, name=name)
        # The controller's times come in whole milliseconds.
        revoked_at, seen_at = (t.ToMilliseconds() / 1e3 for t in (view.revoked_at, view.issued_at))
        if life.issued_at > seen_at + 1e-3:
            current = holder_state(
                life.expires_at, time.time(), is_revoked=life.issued_at <= revoked_at
            )
            view.has_called, view.state = view.has_called and view.state == current, current
            view.issued_at.FromMilliseconds(int(life.issued_at * 1e3))
            view.expires_at.FromMilliseconds(int(life.expires_at * 1e3))
            views[key] = view
    return [views[key] for key in sorted(views)]


def _draw_holders(holders: list[Data]) -> None:
    """Agents in the same state share a row, which shows their earliest expiry."""
    groups: dict[object, list[Data]] = {}
    for each in holders:
        alike = each["role"] == Role.AGENT and (each["state"], each["has_called"])
        groups.setdefault(alike or (each["role"], each["name"]), []).append(each)
    rows = [
        (
            same[0]["role"],
            compress([each["name"] for each in same]),
            state(same[0]["state"]),
            "yes" if same[0]["has_called"] else "no",
            moment(min(filter(None, (each["expires_at"] for each in same)), default=None)),
            moment(max(filter(None, (each["revoked_at"] for each in same)), default=None)),
        )
        for same in groups.values()
    ]
    table(["ROLE", "NAME", "STATE", "HAS CALLED", "EXPIRES", "LAST REVOKED"], rows)


@app.command(epilog=examples("nvlctl pki token r001-n[01-18] --lasts 30m"))
def token(
    nodes: Nodes,
    lasts: Annotated[
        float | None, duration("--lasts", "How long the token is valid. Default: 1h.")
    ] = None,
    output: Output = Format.TABLE,
) -> None:
    """Make a token with which each of these nodes can run `nvl-agent enrol` once."""
    request = pb.CreateTokenRequest(nodes=expand(nodes), seconds=3600 if lasts is None else lasts)
    with connect() as client:
        made = plain(AccessStub(client.channel).CreateToken(request))
    shown = ("Token", made["token"]), ("Fingerprint", made["fingerprint"])
    emit(output, made, lambda _: fields(*shown, ("Expires", moment(made["expires_at"]))))


@app.command(epilog=examples("nvlctl pki revoke agent r001-n07", "nvlctl pki revoke user mallory"))
def revoke(
    role: Annotated[Role, typer.Argument(case_sensitive=False, metavar="ROLE")],
    names: Annotated[
        str,
        typer.Argument(metavar="NAMES", help="The names of nodes or Unix users, as a hostlist."),
    ],
    output: Output = Format.TABLE,
) -> None:
    """Revoke every certificate issued to these names so far, and hold their waiting jobs."""
    revoked = _holders(names)
    with connect() as client:
        done = plain(AccessStub(client.channel).Revoke(pb.RevokeRequest(role=role, names=revoked)))
    emit(output, {"role": role, "names": revoked, **done}, _draw_revoked)
    if unknown := [each for each in done["revocations"] if not each["known"]]:
        near = dict.fromkeys(key.replace("/", " ") for each in unknown for key in each["near"])
        raise NvlError(
            f"the controller has never seen the {role} {compress(_names(unknown))}, but has "
            "recorded the revocation anyway; "
            + (f"it knows the {', the '.join(near)}" if near else "`nvlctl pki list` has the names")
        )


def _names(revocations: list[Data]) -> list[str]:
    return [each["name"] for each in revocations]


def _draw_revoked(done: Data) -> None:
    every = done["revocations"]
    # A controller of the previous release sends no revocations.
    if known := _names([each for each in every if each["known"]]) if every else done["names"]:
        line(f"Revoked the {done['role']} {compress(known)}.")
    if connected := _names([each for each in every if each["was_connected"]]):
        line(f"Ended the open calls of {compress(connected)}.")
    for field, what in (
        ("held_jobs", "Held until `nvlctl job release` or `nvlctl job cancel`"),
        ("running_jobs", "Left running"),
    ):
        if jobs := dict.fromkeys(job for each in every for job in each[field]):
            line(f"{what}: {', '.join(jobs)}.")
    for each in every:
        if each["other_roles"]:
            line(f"{each['name']} still has access as {' and '.join(each['other_roles'])}.")


@app.command(epilog=examples("nvlctl pki renew"))
def renew(output: Output = Format.TABLE) -> None:
    """Renew your own certificate. Agents and controllers renew theirs automatically."""
    with connect() as client:
        answer = AccessStub(client.channel).Renew(pb.RenewRequest(now=True))
    replace_file(client.config.tls.cert, answer.certificate, mode=0o644, durable=True)
    until = plain(answer)["expires_at"]
    emit(output, {"expires_at": until}, lambda _: line(f"Renewed until {moment(until)}."))
