"""The `[kubernetes]` table of the controller's config. docs/configuration.md is made from it."""

from collections import Counter
from typing import Annotated, Self

from nvl.common.config import ReadableFile, Seconds, as_list
from nvl.common.errors import BadInput
from nvl.common.sections import BeforeValidator, Field, Section, model_validator
from nvl.controller.config.switches import hosts
from nvl.core.state.outside import OutsideScheduler
from nvl.kubernetes import names

NAME = "kubernetes"


class NamespaceConfig(Section):
    #: The most nodes that the namespace's running groups may have. Further groups wait.
    nodes: Annotated[int, Field(ge=0)] | None = None
    #: The highest `nvlctl/priority` that its pods may ask for. By default it is 0.
    priority: int | None = None


class KubernetesConfig(Section):
    #: The path of a kubeconfig, whose current context is used. Without it, the controller uses its
    #: pod's service account.
    kubeconfig: ReadableFile | None = None
    #: The racks that are left to `nvlctl job submit`, as a hostlist.
    nvlctl_racks: Annotated[tuple[str, ...], BeforeValidator(hosts)] = ()
    #: Whether to [cordon](kubernetes.md#cordons) a node that is tainted as failed or held.
    cordon: bool = False
    #: What Kubernetes adds to each node's name, such as `.cluster.example`.
    node_suffix: str = ""
    #: A table of the nodes whose names in Kubernetes differ in another way. Each key is a node's
    #: name in nvlctl.
    node_names: dict[str, str] = Field(default_factory=dict)
    #: The namespaces whose pods do not [occupy their nodes](kubernetes.md#other-pods).
    ignored_namespaces: Annotated[tuple[str, ...], BeforeValidator(as_list)] = ("kube-system",)
    #: How long a pod may be unschedulable on its node before another node is chosen.
    unschedulable_seconds: Annotated[Seconds, Field(ge=1)] = 20
    #: The service account, as `NAMESPACE/NAME`, whose pods may enrol as their own nodes' agents.
    agent_service_account: Annotated[str, Field(pattern=r"^([a-z0-9-]+/[a-z0-9.-]+)?$")] = ""
    #: Each of these tables sets limits for one namespace. `[kubernetes.namespaces."*"]` supplies
    #: each limit that a namespace's own table leaves out.
    namespaces: dict[str, NamespaceConfig] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _usable(self) -> Self:
        if why := names.why_unusable():
            raise ValueError(why)
        if self.kubeconfig:
            from nvl.kubernetes.api import Api

            try:
                Api.open(self.kubeconfig)
            except BadInput as error:
                raise ValueError(str(error)) from None
        for name, count in Counter(self.node_names.values()).items():
            if count > 1:
                raise ValueError(f"node_names gives {count} nodes the name {name[:80]!r}")
        return self

    def scheduler(self) -> OutsideScheduler:
        return OutsideScheduler(
            NAME,
            "Kubernetes",
            frozenset(self.nvlctl_racks),
            has_groups=True,
            refusal_seconds=self.unschedulable_seconds,
        )
