"""The objects that a script names as its state: reading them, and loading a snapshot into them."""

import contextlib
import hashlib
import json
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from nvl.trainer.commits import packing
from nvl.trainer.commits.optimisers import keep_types
from nvl.trainer.commits.snapshots import Describer, Packed, Part, Snapshot, local_of, name_of
from nvl.trainer.errors import TrainerError
from nvl.trainer.meeting.default_group import has_broken
from nvl.trainer.own_loop import generators
from nvl.trainer.own_loop.buckets import GradientOrder

#: The library's own entry in the state. No keyword argument has a name like it.
_OWN = "nvl-trainer"


class Statefuls:
    def __init__(self, named: Mapping[str, Any], device: torch.device) -> None:
        self._device, self._describer = device, Describer()
        self._objects = dict(pair for item in named.items() for pair in _each(*item))
        self._orders = {
            name: GradientOrder(inner)
            for name, each in self._objects.items()
            if GradientOrder.matters_to(inner := getattr(each, "_orig_mod", each))
        }
        self._weights = [*{id(each): each for each in self.parameters}.values()]
        #: As it was after the run's first step.
        self._first_outline = ""

    @property
    def optimisers(self) -> list[Optimizer]:
        return [each for each in self._objects.values() if isinstance(each, Optimizer)]

    @property
    def parameters(self) -> list[Tensor]:
        modules = (each for each in self._objects.values() if isinstance(each, nn.Module))
        groups = (group for each in self.optimisers for group in each.param_groups)
        optimised = (parameter for group in groups for parameter in group["params"])
        return [*(parameter for each in modules for parameter in each.parameters()), *optimised]

    @property
    def version(self) -> int:
        """It rises when a weight is changed in place, unless that is done through `.data`."""
        return sum(each._version for each in self._weights)

    def parts(self) -> list[Part]:
        """Call after a step: until then, to ask an object for its state can change it."""
        tensors = self._tensors()
        self._first_outline = self._first_outline or json.dumps(self._outline(tensors))
        return [self._describer.describe(*pair) for pair in tensors.items()]

    def capture(self) -> Packed:
        own = {
            "generators": generators.capture(self._device),
            "orders": {name: order.state_dict() for name, order in self._orders.items()},
            "outline": self._first_outline,
        }
        states = {name: each.state_dict() for name, each in self._objects.items()}
        return self._describer.pack(states | {_OWN: own})

    def load(self, snapshot: Snapshot) -> None:
        tensors = self._tensors()
        self._check_fit(snapshot, tensors)
        state = snapshot.value(_Filler(tensors, self.parameters, self._describer, self._device))
        for name, each in self._objects.items():
            with _blaming(name):
                each.load_state_dict(state[name])
                keep_types(each, state[name])
            if getattr(each, "next_iter_state", None):
                generators.spare_from(each)
        # A model that has outlasted its generation has those of the step that was cut short.
        for parameter in self.parameters:
            parameter.grad = None
        for name, order in self._orders.items():
            order.load_state_dict(state[_OWN]["orders"].get(name, []))
        generators.load(state[_OWN]["generators"], self._device)

    def _tensors(self) -> dict[str, Tensor]:
        """To ask a loader for its state would begin its epoch."""
        tensors: dict[str, Tensor] = {}
        for name, each in self._objects.items():
            if not isinstance(each, DataLoader):
                packing.pack(each.state_dict(), name, tensors)
        return tensors

    def _outline(self, tensors: Mapping[str, Tensor]) -> dict[str, str]:
        """By path or name. Checkpoints store it, so to reword it makes old ones unusable."""
        outline = {path: str(self._describer.describe(path, t)) for path, t in tensors.items()}
        for name, each in self._objects.items():
            outline[name] = "present"
            if isinstance(each, Optimizer):
                shapes = [[[*p.shape] for p in group["params"]] for group in each.param_groups]
                digest = hashlib.sha256(json.dumps(shapes).encode()).hexdigest()[:8]
                outline[name] = f"{type(each).__name__} of {[*map(len, shapes)]} ({digest})"
        return outline

    def _check_fit(self, snapshot: Snapshot, tensors: Mapping[str, Tensor]) -> None:
        """A tensor may be one that grows, or that only a step makes."""
        self._first_outline = snapshot.value(lambda *_: None)[_OWN]["outline"]
        ours, first = self._outline(tensors), json.loads(self._first_outline)
        last = {part.path: str(part) for part in snapshot.parts}
        modules = (*(f"{n}." for n, each in self._objects.items() if isinstance(each, nn.Module)),)
        for name in {**first, **ours}:
            here, there = ours.get(name, "absent"), first.get(name, "absent")
            is_tensor = name not in self._objects and (name in tensors or "torch." in there)
            is_empty = (
                not tensors[name].numel() if name in tensors else not name.startswith(modules)
            )
            if here != there and not (
                is_tensor and (is_empty or last.get(name, "absent") != there)
            ):
                raise TrainerError(
                    f"the state of step {snapshot.tag.step} does not fit: {name} was {there} then, "
                    f"and is {here} now; the function must build the same objects each time"
                )


class _Filler:
    """It fills tensors in place where they exist, so that the device needs no more room."""

    def __init__(
        self,
        tensors: Mapping[str, Tensor],
        parameters: list[Tensor],
        describer: Describer,
        device: torch.device,
    ) -> None:
        self._tensors, self._describer, self._device = tensors, describer, device
        spread: list[Any] = [t for t in (*tensors.values(), *parameters) if local_of(t) is not t]
        self._meshes = {name_of(mesh): mesh for mesh in {t.device_mesh for t in spread}}
        self._placements = {repr(each): each for t in spread for each in t.placements}

    @torch.no_grad()
    def __call__(self, part: Part, data: Tensor) -> Tensor:
        tensor = self._tensors.get(part.path)
        if tensor is not None and self._describer.describe(part.path, tensor) == part:
            local_of(tensor).copy_(data)
            return tensor
        local = data.to(self._device if part.device != "cpu" else "cpu", copy=True)
        if part.spread is None:
            return local
        from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

        usual = Replicate(), Partial(), *map(Shard, range(len(part.shape)))
        placements = {repr(each): each for each in usual} | self._placements
        try:
            return DTensor.from_local(
                local,
                self._meshes[part.spread["mesh"]],
                [placements[text] for text in part.spread["placements"]],
                shape=torch.Size(part.spread["shape"]),
                stride=tuple(part.spread["stride"]),
            )
        except KeyError as error:
            raise TrainerError(
                f"{part.path} is a DTensor with {error}, which no tensor given to restore has"
            ) from None


class _Values:
    def __init__(self, values: dict[Any, Any]) -> None:
        self._values = values

    def state_dict(self) -> dict[Any, Any]:
        return {**self._values}

    def load_state_dict(self, state: dict[Any, Any]) -> None:
        self._values.clear()
        self._values.update(state)


def _has_state(thing: Any) -> bool:
    if isinstance(thing, list | tuple | dict):
        return any(map(_has_state, thing.values() if isinstance(thing, dict) else thing))
    return hasattr(thing, "state_dict") or generators.adapt(thing) is not None


def _each(name: str, thing: Any) -> Iterator[tuple[str, Any]]:
    if hasattr(thing, "state_dict") and hasattr(thing, "load_state_dict"):
        yield name, thing
    elif isinstance(thing, dict) and not _has_state(thing):
        yield name, _Values(thing)
    elif isinstance(thing, list | tuple | dict):
        for key, item in thing.items() if isinstance(thing, dict) else enumerate(thing):
            yield from _each(f"{name}.{key}", item)
    elif generator := generators.adapt(thing):
        yield name, generator
    elif thing is not None:
        raise TrainerError(
            f"{name} is a {type(thing).__qualname__}, which has no state_dict and load_state_dict; "
            "keep plain values and tensors in a dict of their own, and pass that"
        )


@contextlib.contextmanager
def _blaming(name: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError, LookupError, TypeError) as error:
        if has_broken(error):
            raise
        raise TrainerError(f"the state that was committed does not fit {name}: {error}") from error
