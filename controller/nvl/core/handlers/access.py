"""Enrolment tokens, certificate holders and revocations."""

from collections.abc import Iterable
from dataclasses import replace

from nvl.core.jobs.lifecycle import leave_plan
from nvl.core.state.cluster import Cluster
from nvl.core.state.events import CONTROLLER, EventKind
from nvl.core.state.inputs import (
    CallersSeen,
    CreateToken,
    Enrol,
    Invalid,
    RecallRevocations,
    Refused,
    Revoke,
)
from nvl.core.state.job import Job, JobPhase
from nvl.core.state.reasons import JobReason
from nvl.core.state.records import SUBMITTERS, Holder, Token
from nvl.core.state.view import ClusterView
from nvl.core.state.words import counted, in_words

MAX_TOKENS = 1000
MAX_TOKEN_NODES = 4096
MAX_TOKEN_SECONDS = 7 * 86400
_MAX_HOLDERS = 200_000


def create_token(cluster: Cluster, command: CreateToken) -> None:
    if not 1 <= len(command.nodes) <= MAX_TOKEN_NODES:
        raise Invalid(f"a token is for 1 to {MAX_TOKEN_NODES:,} nodes")
    if not 1 <= command.seconds <= MAX_TOKEN_SECONDS:
        raise Invalid("a token lasts from a second to a week")
    for name in () if command.is_by_admin else command.nodes:
        if holder_of(cluster, "agent", name).was_live:
            raise Refused(
                f"{name} was live when it was revoked, and whoever takes its name gets its jobs; "
                "have an admin make this token"
            )
    now = cluster.now.unix
    expired = [token for token in cluster.tokens.values() if token.expires_at <= now]
    if len(cluster.tokens) - len(expired) >= MAX_TOKENS:
        raise Refused(f"{MAX_TOKENS:,} tokens are still valid; make one for many nodes")
    for token in expired:
        cluster.delete(token)
    token = Token(command.digest, command.nodes, now, now + command.seconds, command.actor)
    cluster.save(token)
    length = in_words(command.seconds)
    message = f"a token for {counted(len(token.nodes), 'node')} was made, valid for {length}"
    cluster.log(EventKind.TOKEN_MADE, message, actor=command.actor)


def enrol(cluster: Cluster, command: Enrol) -> None:
    """The same key may ask again, since the answer can be lost."""
    if command.vouched_by:
        _enrol_vouched(cluster, command)
        return
    name, token = command.node, cluster.tokens.get(command.token_digest)
    if token is None or token.expires_at <= cluster.now.unix:
        raise Refused("the token is wrong or has expired; `nvlctl pki token` makes one")
    if name not in token.nodes:
        raise Refused(f"the token is not for {name}")
    makers = (holder_of(cluster, role, token.actor) for role in ("operator", "admin"))
    if any(token.made_at <= (maker.revoked_at or 0) for maker in makers):
        raise Refused(f"{token.actor} made this token, and has been revoked; make a new one")
    holder = holder_of(cluster, "agent", name)
    if token.made_at <= (holder.revoked_at or 0):
        raise Refused(f"{name} was revoked after this token was made; make a new one")
    if holder.key_digest == command.key_digest:
        return
    is_certified = name in cluster.nodes and (
        holder.revoked_at is None or cluster.contacts[name].connected
    )
    if holder.key_digest or is_certified:
        raise Refused(
            f"{name} is already enrolled; `nvlctl pki revoke agent {name}` frees the name"
        )
    _note_key(cluster, holder, command, token.actor)


def _enrol_vouched(cluster: Cluster, command: Enrol) -> None:
    """Each of the node's pods has a new key. After a revocation, a token is a person's consent."""
    name, holder = command.node, holder_of(cluster, "agent", command.node)
    if holder.key_digest == command.key_digest:
        return
    if holder.is_revoked and not any(
        name in token.nodes and (holder.revoked_at or 0) < token.made_at
        for token in cluster.tokens.values()
        if cluster.now.unix < token.expires_at
    ):
        raise Refused(f"{name} was revoked; `nvlctl pki token {name}` lets it enrol again")
    if name in cluster.nodes and cluster.is_heard(name):
        raise Refused(f"{name} has an agent already, which is connected; stop that one first")
    _note_key(cluster, holder, command, command.vouched_by)


def _note_key(cluster: Cluster, holder: Holder, command: Enrol, actor: str) -> None:
    cluster.save(replace(holder, key_digest=command.key_digest, was_live=False))
    message = f"{command.node} enrolled"
    evidence = f"from {command.peer}, with the key {command.key_digest[:16]}"
    cluster.log(
        EventKind.NODE_ENROLLED, message, actor=actor, evidence=evidence, nodes=[command.node]
    )


def revoke(cluster: Cluster, command: Revoke) -> None:
    if len(cluster.holders) + len(command.names) > _MAX_HOLDERS:
        raise Refused(f"at most {_MAX_HOLDERS:,} names can be on record")
    jobs = unfinished_jobs(cluster, command.names)
    for name in dict.fromkeys(command.names):
        holder = holder_of(cluster, command.role, name)
        nodes = [name] if command.role == "agent" else []
        was_live = holder.was_live or any(_is_live(cluster, node) for node in nodes)
        holder = replace(
            holder,
            key_digest="",
            revoked_at=max(cluster.now.unix, holder.revoked_at or 0, holder.issued_at or 0),
            jobs=(),
            was_live=was_live and not command.is_by_admin,
        )
        cluster.save(holder)
        message = f"the certificates of the {command.role} {name} are revoked"
        cluster.log(EventKind.CERTIFICATE_REVOKED, message, actor=command.actor, nodes=nodes)
        _hold_jobs(cluster, holder, jobs[name], command.actor)


def recall(cluster: Cluster, news: RecallRevocations) -> None:
    """A restore can also bring back jobs that a revocation has yet to deal with."""
    for identity, at in news.revoked_at.items():
        holder = cluster.holders.get(identity) or Holder(identity)
        if at > (holder.revoked_at or 0):
            cluster.save(replace(holder, key_digest="", revoked_at=at, jobs=()))
            message = f"the store had lost the revocation of {identity}, which still holds"
            cluster.log(EventKind.CERTIFICATE_REVOKED, message)
    revoked = [(h.identity.partition("/")[2], h) for h in cluster.holders.values() if h.revoked_at]
    jobs = unfinished_jobs(cluster, (name for name, _ in revoked))
    for name, holder in revoked:
        _hold_jobs(cluster, holder, jobs[name], CONTROLLER)


def take_callers(cluster: Cluster, news: CallersSeen) -> None:
    for identity, (issued_at, expires_at) in news.lives.items():
        old = cluster.holders.get(identity)
        new = merged(old or Holder(identity), Holder(identity, "", None, issued_at, expires_at))
        if new != old and (old or len(cluster.holders) < _MAX_HOLDERS):
            cluster.save(new)


def merged(one: Holder, other: Holder) -> Holder:
    """All that two records of one name know. A revocation voids what was known before it."""
    old, new = sorted((one, other), key=lambda holder: holder.revoked_at or 0)
    if old.revoked_at == new.revoked_at:
        jobs, was_live = (*dict.fromkeys(old.jobs + new.jobs),), old.was_live or new.was_live
        key_digest = new.key_digest or old.key_digest
        new = replace(new, key_digest=key_digest, jobs=jobs, was_live=was_live)
    seen = [holder for holder in (old, new) if holder.issued_at is not None]
    seen = [h for h in seen if (h.issued_at or 0) > (new.revoked_at or 0)] or seen
    return replace(
        new,
        issued_at=max((holder.issued_at or 0 for holder in seen), default=None),
        expires_at=max((holder.expires_at or 0 for holder in seen), default=None),
    )


def holder_of(cluster: ClusterView, role: str, name: str) -> Holder:
    return cluster.holders.get(f"{role}/{name}") or Holder(f"{role}/{name}")


def unfinished_jobs(cluster: ClusterView, users: Iterable[str]) -> dict[str, list[Job]]:
    jobs: dict[str, list[Job]] = {user: [] for user in users}
    for job in cluster.jobs.values():
        if job.spec.user in jobs and not job.is_finished:
            jobs[job.spec.user].append(job)
    return jobs


def _is_live(cluster: ClusterView, name: str) -> bool:
    if name not in cluster.nodes:
        return False
    return cluster.contacts[name].connected or name in cluster.unheard or bool(cluster.seat(name))


def _hold_jobs(cluster: Cluster, holder: Holder, jobs: Iterable[Job], actor: str) -> None:
    """Held and not cancelled, since it may be only a laptop that was lost."""
    role, _, name = holder.identity.partition("/")
    dealt_with, until = {*holder.jobs}, holder.revoked_at or 0
    due = [job for job in jobs if job.submitted_at <= until and job.id not in dealt_with]
    if not due or role not in SUBMITTERS:
        return
    cluster.save(replace(holder, jobs=(*holder.jobs, *(job.id for job in due))))
    others = (holder_of(cluster, other, name) for other in SUBMITTERS if other != role)
    if any(other.has_access(cluster.now.unix) for other in others):
        return
    for job in due:
        is_undecided = job.phase in (JobPhase.UNCONFIRMED, JobPhase.DEPENDENT)
        if job.is_in_queue or (is_undecided and not job.is_held):
            leave_plan(cluster, job)
            job.is_held = True
            reason = f"held, since {name} was revoked; `nvlctl job release` lets it run"
            job.set_reason(JobReason.USER_REVOKED, reason)
            cluster.set_slices(job, {})
            cluster.log(EventKind.JOB_HELD, f"{job.name} is {job.reason}", actor=actor, job=job)
