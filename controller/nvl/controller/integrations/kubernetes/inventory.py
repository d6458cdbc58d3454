"""All that the bridge knows of Kubernetes, and which of it has changed since the last look."""

import asyncio
from collections import deque
from collections.abc import Iterable
from typing import Any, TypeVar

import msgspec

from nvl.controller.config.kubernetes import KubernetesConfig
from nvl.controller.integrations.kubernetes import grouping
from nvl.controller.integrations.kubernetes.demands import Demands, demands_of, others_taints
from nvl.controller.integrations.kubernetes.grouping import Group, GroupKey, Member, Shape
from nvl.controller.integrations.kubernetes.mirror import Mirror
from nvl.kubernetes import api, names
from nvl.kubernetes.objects import Node, Owner, Pod

K = TypeVar("K")

_MAX_DEMANDS, _MAX_UNGATED = 1024, 256
#: Their pods are on every node, as part of it.
_PER_NODE_OWNERS = ("DaemonSet", "Node")


class Inventory:
    """Nodes go by their names in nvlctl, except in `nodes`."""

    def __init__(self, config: KubernetesConfig) -> None:
        self._config = config
        self._own_names = {theirs: ours for ours, theirs in config.node_names.items()}
        self.nodes = Mirror(api.NODES, self._take_node)
        self.pods = Mirror(api.PODS, self._take_pod)
        owners = [Mirror(kind, self._take_owner) for kind in (api.JOBS, api.STATEFUL_SETS)]
        self.mirrors: list[Mirror[Any]] = [self.nodes, self.pods, *owners]

        #: By job id.
        self.groups: dict[str, Group] = {}
        #: By uid: pods of groups, and the other pods that occupy their nodes.
        self.members: dict[str, Member] = {}
        self.others: dict[str, Pod] = {}
        #: The uids of the pods that kube-scheduler may put on any node.
        self.unbound: set[str] = set()
        #: New pods that have a group's annotation, and not the gate.
        self.ungated: deque[Pod] = deque(maxlen=_MAX_UNGATED)
        self._on_node: dict[str, dict[str, None]] = {}
        self._owners: dict[GroupKey, dict[str, Owner]] = {}
        self._unsuited: dict[bytes, tuple[Demands, frozenset[str]]] = {}

        #: Names of nodes, ids of groups, and uids of other pods.
        self.changed_nodes: set[str] = set()
        self.changed_groups: set[str] = set()
        self.changed_others: set[str] = set()
        self.changed = asyncio.Event()

    @property
    def is_current(self) -> bool:
        return all(mirror.is_current for mirror in self.mirrors)

    def their_name(self, name: str) -> str:
        return self._config.node_names.get(name) or name + self._config.node_suffix

    def own_name(self, theirs: str) -> str:
        """Empty if the config leaves no name for it."""
        name = self._own_names.get(theirs) or theirs.removesuffix(self._config.node_suffix)
        return name if self.their_name(name) == theirs else ""

    def node(self, name: str) -> Node | None:
        return self.nodes.items.get(self.their_name(name))

    def members_on(self, name: str) -> list[Member]:
        return [self.members[uid] for uid in self._on_node.get(name, ()) if uid in self.members]

    def others_on(self, name: str) -> list[Pod]:
        return [self.others[uid] for uid in self._on_node.get(name, ()) if uid in self.others]

    def owners_of(self, group: Group) -> list[Owner]:
        """A JobSet may also have Jobs that are no part of the group."""
        used = {m.pod.metadata.owner.uid for m in group.members.values() if m.pod.metadata.owner}
        return [
            owner
            for uid, owner in self._owners.get(group.key, {}).items()
            if group.key.shape is Shape.PLAIN or uid in used or _is_gated(owner)
        ]

    def unsuited(self, all_demands: Iterable[bytes]) -> frozenset[str]:
        found: frozenset[str] = frozenset()
        for encoded in all_demands:
            if encoded not in self._unsuited:
                if len(self._unsuited) >= _MAX_DEMANDS:
                    self._unsuited.clear()
                demands = msgspec.json.decode(encoded, type=Demands)
                refusing = (n for n, node in self.nodes.items.items() if not demands.allow(node))
                self._unsuited[encoded] = demands, frozenset(map(self.own_name, refusing))
            found = found | self._unsuited[encoded][1] if found else self._unsuited[encoded][1]
        return found

    def drop_if_empty(self, job_id: str) -> None:
        group = self.groups.get(job_id)
        if group and not (group.members or group.key in self._owners):
            del self.groups[job_id]

    def _take_node(self, old: Node | None, new: Node | None) -> None:
        either = new or old
        if not (either and (name := self.own_name(either.metadata.name))):
            return
        if not (old and new) or old.is_ready != new.is_ready:
            self.changed_groups.update(member.key.job_id for member in self.members_on(name))
        if new and (not old or _offers(old) != _offers(new)):
            for encoded, (demands, refusing) in self._unsuited.items():
                if demands.allow(new) == (name in refusing):
                    self._unsuited[encoded] = demands, refusing ^ {name}
                    self.changed_groups.update(self.groups)
        self.changed_nodes.add(name)
        self.changed.set()

    def _take_owner(self, old: Owner | None, new: Owner | None) -> None:
        if old:
            _discard(self._owners, grouping.key_of_owner(old), old.metadata.uid)
        if new:
            self._owners.setdefault(grouping.key_of_owner(new), {})[new.metadata.uid] = new
        for owner in filter(None, (old, new)):
            key = grouping.key_of_owner(owner)
            if _is_gated(owner) or key.job_id in self.groups:
                self._group(key)
                self.changed.set()

    def _take_pod(self, old: Pod | None, new: Pod | None) -> None:
        if old:
            self._unlist(old.metadata.uid)
        if new and not new.is_gone:
            self._list(new)
            notes = new.metadata.annotations
            is_plain = names.RUN not in notes and names.GATE not in new.spec.gates
            if is_plain and not (old or new.has_ended) and f"{names.PREFIX}nodes" in notes:
                self.ungated.append(new)
        if self.changed_nodes or self.changed_groups:
            self.changed.set()

    def _list(self, pod: Pod) -> None:
        meta = pod.metadata
        if member := self._as_member(pod):
            self.members[meta.uid] = self._group(member.key).members[meta.uid] = member
            name = member.node
        elif self._occupies(pod) and (name := self.own_name(pod.spec.node_name)):
            self.others[meta.uid] = pod
            self.changed_others.add(meta.uid)
        else:
            if not pod.spec.node_name:
                self.unbound.add(meta.uid)
            return
        if name:
            self._on_node.setdefault(name, {})[meta.uid] = None
            self.changed_nodes.add(name)

    def _unlist(self, uid: str) -> None:
        name = ""
        self.unbound.discard(uid)
        if member := self.members.pop(uid, None):
            del self._group(member.key).members[uid]
            name = member.node
        elif pod := self.others.pop(uid, None):
            self.changed_others.add(uid)
            name = self.own_name(pod.spec.node_name)
        if name:
            _discard(self._on_node, name, uid)
            self.changed_nodes.add(name)

    def _as_member(self, pod: Pod) -> Member | None:
        """A steered pod that has lost its owner, or is not where it was sent, is like any other."""
        launch, is_gated = grouping.launch_of(pod), names.GATE in pod.spec.gates
        if not (launch or is_gated):
            return None
        key, name = grouping.key_of_pod(pod.metadata), pod.metadata.annotations.get(names.NODE, "")
        is_astray = not name or pod.spec.node_name not in ("", self.their_name(name))
        if launch and (is_astray or key.shape is Shape.STRAY):
            return None
        return Member(pod, key, name if launch else "", launch, demands_of(pod))

    def _occupies(self, pod: Pod) -> bool:
        owner, namespace = pod.metadata.owner, pod.metadata.namespace
        is_part_of_node = owner and owner.kind in _PER_NODE_OWNERS
        is_ignored = is_part_of_node or namespace in self._config.ignored_namespaces
        return bool(pod.spec.node_name) and not is_ignored

    def _group(self, key: GroupKey) -> Group:
        """Notes that it has changed."""
        job_id = key.job_id
        self.changed_groups.add(job_id)
        if job_id not in self.groups:
            self.groups[job_id] = Group(key)
        return self.groups[job_id]


def _is_gated(owner: Owner) -> bool:
    return names.GATE in owner.spec.template.spec.gates


def _offers(node: Node) -> object:
    return node.metadata.labels, others_taints(node), node.status.allocatable


def _discard(index: dict[K, dict[str, Any]], key: K, uid: str) -> None:
    del index[key][uid]
    if not index[key]:
        del index[key]
