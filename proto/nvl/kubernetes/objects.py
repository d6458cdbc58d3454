"""The few fields of Kubernetes's objects that nvlctl reads.

A controller keeps every node and pod in memory, and most of their bulk is of no use to it. Lists
that are written back whole stay as they came, so that no field that is unknown here is lost.
"""

from typing import Any

from msgspec import Struct, field

from nvl.kubernetes import names

Json = dict[str, Any]

JOB_INDEX = "batch.kubernetes.io/job-completion-index"
#: The condition of a pod that is stopped through no fault of its own.
DISRUPTION = "DisruptionTarget"


class _Part(Struct, rename="camel", kw_only=True):
    pass


class OwnerReference(_Part):
    kind: str
    name: str
    uid: str
    controller: bool = False


class Meta(_Part):
    name: str = ""
    namespace: str = ""
    uid: str = ""
    resource_version: str = ""
    creation_timestamp: str | None = None
    deletion_timestamp: str | None = None
    deletion_grace_period_seconds: int | None = None
    finalizers: list[str] = []
    labels: dict[str, str] = {}
    #: Only nvlctl's are kept, and a Job's index.
    annotations: dict[str, str] = {}
    owner_references: list[OwnerReference] = []

    def __post_init__(self) -> None:
        self.annotations = {
            key: value
            for key, value in self.annotations.items()
            if key.lower().startswith(names.PREFIX) or key == JOB_INDEX
        }

    @property
    def owner(self) -> OwnerReference | None:
        return next((owner for owner in self.owner_references if owner.controller), None)


class Condition(_Part):
    type: str
    status: str
    reason: str = ""
    message: str = ""


class Status(_Part):
    conditions: list[Condition] = []

    def condition(self, kind: str, status: str = "") -> Condition | None:
        return next(
            (c for c in self.conditions if c.type == kind and status in ("", c.status)), None
        )


class Object(_Part):
    metadata: Meta


class _Fields(_Part):
    spec: Json = field(name="f:spec", default={})


class _Manager(_Part):
    manager: str = ""
    fields_v1: _Fields = field(default_factory=_Fields)


class NodeMeta(Meta):
    managed_fields: list[_Manager] = []


class NodeSpec(_Part):
    unschedulable: bool = False
    taints: list[Json] = []


class NodeStatus(Status):
    allocatable: dict[str, str] = {}


class Node(Object):
    metadata: NodeMeta
    spec: NodeSpec = field(default_factory=NodeSpec)
    status: NodeStatus = field(default_factory=NodeStatus)

    @property
    def is_ready(self) -> bool:
        return self.status.condition("Ready", "True") is not None

    @property
    def cordoned_by(self) -> str:
        """The program whose cordon it has, if it has one. Any other counts before nvlctl."""
        if not self.spec.unschedulable:
            return ""
        fields = self.metadata.managed_fields
        others = {m.manager for m in fields if "f:unschedulable" in m.fields_v1.spec} - {
            names.WRITER
        }
        is_ours = not others and names.CORDONED in self.metadata.annotations
        return names.WRITER if is_ours else min(filter(None, others), default="someone")


class _Gate(_Part):
    name: str


class _Selector(_Part):
    node_selector_terms: list[Json] | None = None


class _NodeAffinity(_Part):
    required: _Selector = field(
        name="requiredDuringSchedulingIgnoredDuringExecution", default_factory=_Selector
    )


class _Affinity(_Part):
    node_affinity: _NodeAffinity = field(default_factory=_NodeAffinity)


class _Gated(_Part):
    scheduling_gates: list[_Gate] = []

    @property
    def gates(self) -> list[str]:
        return [gate.name for gate in self.scheduling_gates]


class _Resources(_Part):
    limits: dict[str, str] = {}


class _ContainerSpec(_Part):
    resources: _Resources = field(default_factory=_Resources)


class PodSpec(_Gated):
    containers: list[_ContainerSpec] = []
    node_name: str = ""
    node_selector: dict[str, str] = {}
    tolerations: list[Json] = []
    affinity: _Affinity = field(default_factory=_Affinity)

    @property
    def terms(self) -> list[Json]:
        """A node must match one of these, if there are any."""
        return self.affinity.node_affinity.required.node_selector_terms or []


class Termination(_Part):
    exit_code: int = 0
    finished_at: str | None = None


class _ContainerState(_Part):
    running: Json | None = None
    terminated: Termination | None = None


class _Container(_Part):
    restart_count: int = 0
    state: _ContainerState = field(default_factory=_ContainerState)
    last_state: _ContainerState = field(default_factory=_ContainerState)

    @property
    def end(self) -> Termination | None:
        """How it last ended, unless it is running again."""
        if self.state.running is not None:
            return None
        return self.state.terminated or self.last_state.terminated


class PodStatus(Status):
    phase: str = ""
    container_statuses: list[_Container] = []


class Pod(Object):
    spec: PodSpec = field(default_factory=PodSpec)
    status: PodStatus = field(default_factory=PodStatus)

    @property
    def is_gone(self) -> bool:
        """Only a finalizer keeps it on record.

        Without one, its deletion may have been cut short between its two steps, and must be
        repeated.
        """
        return self.metadata.deletion_grace_period_seconds == 0 and bool(self.metadata.finalizers)

    @property
    def has_ended(self) -> bool:
        return self.status.phase in ("Succeeded", "Failed")

    @property
    def ends(self) -> list[Termination]:
        return [each.end for each in self.status.container_statuses if each.end]


class _Template(_Part):
    metadata: Meta = field(default_factory=Meta)
    spec: _Gated = field(default_factory=_Gated)


class _Ordinals(_Part):
    start: int = 0


class OwnerSpec(_Part):
    template: _Template = field(default_factory=_Template)
    # A StatefulSet's
    replicas: int | None = None
    ordinals: _Ordinals = field(default_factory=_Ordinals)
    # A Job's
    completions: int | None = None
    parallelism: int = 1
    completion_mode: str = ""
    suspend: bool = False
    pod_failure_policy: Json = {}
    backoff_limit: int = 0
    backoff_limit_per_index: int | None = None


class OwnerStatus(Status):
    failed: int = 0


class Owner(Object):
    """A Job or a StatefulSet."""

    spec: OwnerSpec = field(default_factory=OwnerSpec)
    status: OwnerStatus = field(default_factory=OwnerStatus)

    @property
    def kind(self) -> str:
        return "Job" if self.spec.replicas is None else "StatefulSet"

    @property
    def size(self) -> int:
        return self.spec.replicas or self.spec.completions or 0

    @property
    def counts_disruptions(self) -> bool:
        """It is a Job that takes a pod's eviction or deletion for a failure."""
        rules = self.spec.pod_failure_policy.get("rules") or ()
        ignored = (
            c for r in rules if r["action"] == "Ignore" for c in r.get("onPodConditions") or ()
        )
        return self.kind == "Job" and not any(each["type"] == DISRUPTION for each in ignored)

    @property
    def may_fail_if_evicted(self) -> bool:
        """The Job's status does not say how many retries each index has left."""
        has_room = self.status.failed + self.size <= self.spec.backoff_limit
        is_safe = has_room and self.spec.backoff_limit_per_index is None
        return self.counts_disruptions and not is_safe
