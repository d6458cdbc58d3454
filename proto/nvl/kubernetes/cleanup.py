"""Removing all that nvlctl has written in Kubernetes."""

import asyncio
import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

from nvl.common.errors import NvlError
from nvl.kubernetes import marks, names
from nvl.kubernetes.api import EVENTS, NODES, NOT_FOUND, PODS, Api, KubernetesError
from nvl.kubernetes.objects import Json, Node, Pod

_NONE = marks.Marks()
_LOOKS, _LOOK_SECONDS = 10, 0.5


@dataclass
class Tally:
    """How many of each had something of nvlctl's."""

    nodes: int = 0
    pods: int = 0
    events: int = 0
    #: Pods that wait at nvlctl's gate, which their users wrote.
    gated_pods: int = 0


async def clean(api: Api, *, ungates: bool, is_trial: bool) -> Tally:
    """Everything is read before anything is changed, and it can be run again."""
    _, nodes = await api.list_all(NODES)
    nodes = [n for n in nodes if marks.main_change(n, _NONE) or marks.condition_changes(n, _NONE)]
    _, pods = await api.list_all(PODS)
    changes = [(pod, change) for pod in pods if (change := _change(pod, ungates=ungates))]
    _, events = await api.list_all(EVENTS, f"source={names.WRITER}")
    gated = sum(names.GATE in pod.spec.gates for pod in pods)
    if not is_trial:
        if labelled := next((n for n in nodes if marks.marks_on(n).rack), None):
            await _check_bridge_is_off(api, labelled)
        for node in nodes:
            with _unless_gone():
                await marks.write_conditions(api, await marks.write_main(api, node, _NONE), _NONE)
        for pod, change in changes:
            with _unless_gone():
                await api.patch(PODS, pod.metadata, change, if_unchanged="spec" in change)
        for event in events:
            with _unless_gone():
                await api.delete(EVENTS, event.metadata)
    return Tally(len(nodes), len(changes), len(events), gated)


async def _check_bridge_is_off(api: Api, node: Node) -> None:
    """A bridge puts a node's label back at once. But it knows a running pod only by its
    annotations, and without them would never replace that pod after a fault.
    """
    unlabel = {"metadata": {"labels": {names.RACK_LABEL: None}}}
    await api.patch(NODES, node.metadata, unlabel, if_unchanged=False)
    for _ in range(_LOOKS):
        await asyncio.sleep(_LOOK_SECONDS)
        if marks.marks_on(await api.get(NODES, node.metadata)).rack:
            raise NvlError(
                "a controller is still writing to this cluster, so nothing was removed; uninstall "
                "the chart, or stop the controller, first"
            )


def _change(pod: Pod, *, ungates: bool) -> Json:
    change: Json = {}
    if written := pod.metadata.annotations.keys() & names.POD_ANNOTATIONS:
        change["metadata"] = {"annotations": dict.fromkeys(written)}
    if ungates and names.GATE in pod.spec.gates:
        others = [{"name": gate} for gate in pod.spec.gates if gate != names.GATE]
        change["spec"] = {"schedulingGates": others}
    return change


@contextlib.contextmanager
def _unless_gone() -> Iterator[None]:
    try:
        yield
    except KubernetesError as error:
        if error.code != NOT_FOUND:
            raise
