"""Who has access, and what a revocation cut off, as messages."""

import difflib
from collections.abc import Collection, Iterator, Mapping

from nvl.common.identity import Identity, Role
from nvl.controller.api.views import timestamp
from nvl.core.handlers import access
from nvl.core.state.job import JobState
from nvl.core.state.node import natural
from nvl.core.state.records import Holder
from nvl.core.state.view import ClusterView
from nvl.pki.certificates import Life
from nvl.pki.holders import holder_state
from nvl.proto.v1 import access_pb2 as pb

_PEOPLE = (Role.VIEWER, Role.USER, Role.OPERATOR, Role.ADMIN)
#: Looking for near names is slow, so of many unknown ones only the first get any.
_MOST_SEARCHES = 3


def holders(
    stored: Mapping[str, Holder],
    issued: Mapping[str, Life],
    now: float,
    nodes: Collection[str] = (),
) -> Iterator[pb.Holder]:
    """Both mappings are by ROLE/NAME. A node may have called before certificates were noted."""
    agents = {Identity(Role.AGENT, name).key for name in nodes}
    for key in sorted({*stored, *issued, *agents}, key=natural):
        holder = seen = stored.get(key) or Holder(key)
        if life := issued.get(key):
            holder = access.merged(seen, Holder(key, "", None, *life))
        role, _, name = key.partition("/")
        is_same = seen.is_revoked == holder.is_revoked
        yield pb.Holder(
            role=role,
            name=name,
            state=holder_state(holder.expires_at, now, is_revoked=holder.is_revoked),
            has_called=is_same and (seen.issued_at is not None or key in agents),
            issued_at=timestamp(holder.issued_at),
            expires_at=timestamp(holder.expires_at),
            revoked_at=timestamp(holder.revoked_at),
        )


def known_names(cluster: ClusterView) -> set[str]:
    """As ROLE/NAME. To have been revoked is not enough, since that may have been a typo."""
    known = {h.identity for h in cluster.holders.values() if h.issued_at or h.key_digest}
    return known | {Identity(Role.AGENT, name).key for name in cluster.nodes}


def revocations(
    cluster: ClusterView,
    revoked: Collection[Identity],
    known: Collection[str],
    callers: Collection[Identity],
) -> Iterator[pb.Revocation]:
    """`known` and `callers` are as they were before."""
    jobs, searches = access.unfinished_jobs(cluster, (who.name for who in revoked)), 0
    for who in revoked:
        view = pb.Revocation(name=who.name, known=who.key in known, was_connected=who in callers)
        if not view.known and (searches := searches + 1) <= _MOST_SEARCHES:
            view.near.extend(_near(who, known))
        if who.role in _PEOPLE:
            for role in _PEOPLE:
                if access.holder_of(cluster, role, who.name).has_access(cluster.now.unix):
                    view.other_roles.append(role)
            theirs = jobs[who.name] if who.role is not Role.VIEWER else []
            view.held_jobs.extend(job.name for job in theirs if job.is_held)
            view.running_jobs.extend(job.name for job in theirs if job.state is JobState.RUNNING)
        elif who.role is Role.AGENT and (running := cluster.running_rank(who.name)):
            view.running_jobs.append(running[0].name)
        yield view


def _near(who: Identity, known: Collection[str]) -> list[str]:
    by_name: dict[str, list[str]] = {}
    for key in sorted(known):
        by_name.setdefault(key.partition("/")[2].lower(), []).append(key)
    # Names that begin alike, or else a large fleet's would hold up the controller.
    alike = sorted(by_name, key=lambda name: name[:6] != who.name.lower()[:6])[:2000]
    close = difflib.get_close_matches(who.name.lower(), alike, 3, 0.6)
    return [key for name in close for key in by_name[name]]
