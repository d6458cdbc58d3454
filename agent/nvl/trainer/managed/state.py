"""The training state that a step changes, in a form that can be sharded and joined again.

A *shard* is a span of every split tensor: weights, and the optimiser's tensors of the same shape.
All the rest is *common*, and each worker has all of it.
"""

import contextlib
import copy
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from nvl.trainer import signals
from nvl.trainer.commits.optimisers import keep_types
from nvl.trainer.errors import TrainerError
from nvl.trainer.managed.data import Loader
from nvl.trainer.managed.layers import ParallelLinear, Split
from nvl.trainer.meeting.group import Group, check_serialisable, decode, encode
from nvl.trainer.meeting.layout import WHOLE, Span

#: By parameter name, and the optimiser's key or "" for the weights.
Shard = dict[tuple[str, str], Tensor]
Common = dict[str, Any]


class Stateful(Protocol):
    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> Any: ...


class State:
    def __init__(
        self,
        model: nn.Module,
        optimisers: Sequence[torch.optim.Optimizer],
        extras: Mapping[str, Stateful],
        loader: Loader | None,
        device: torch.device,
        seed: int | None,
    ) -> None:
        """A `seed` overrules that of any state which is loaded."""
        self.model, self.optimisers, self.loader, self.device = model, optimisers, loader, device
        self.seed, self._chosen_seed = seed or 0, seed
        #: How many of the latest steps were skipped.
        self.skipped = 0
        #: A change is half made.
        self.is_half_changed = False
        #: How many steps it has had. None until it is the job's, and not just this process's.
        self.step: int | None = None
        self.span = WHOLE
        self.parameters = dict(model.named_parameters())
        self._extras = extras
        self._layers = [each for each in model.modules() if isinstance(each, ParallelLinear)]
        splits = {
            layer.get_parameter(name): split
            for layer in self._layers
            for name, split in layer.splits.items()
        }
        self.splits: dict[str, Split] = {
            name: splits[each] for name, each in self.parameters.items() if each in splits
        }
        every_name = model.named_parameters(remove_duplicate=False)
        self._split_keys = {name for name, each in every_name if each in splits}
        #: For each optimiser, the names of its parameters.
        self._optimised = self._optimised_names()
        self._optimiser_of = {
            name: optimiser
            for optimiser, names in zip(optimisers, self._optimised, strict=True)
            for name in names
        }
        if len(self._optimiser_of) < sum(len({*names}) for names in self._optimised):
            raise TrainerError("two optimisers have the same parameter")
        self.outline = self._outline()
        self._undo: tuple[list[tuple[Tensor, Tensor]], dict[str, Any]] | None = None
        self._buffer_names = [name for name, _ in model.named_buffers() if name in self.outline]
        #: Masks and the like, which were built with infinities.
        self._unbounded = {
            name for name, each in model.state_dict().items() if not _is_finite(each)
        }
        for name, extra in extras.items():
            check_serialisable(name, extra)

    @property
    def has_buffers(self) -> bool:
        return bool(self._buffer_names)

    @property
    def is_in_step(self) -> bool:
        return self._undo is not None

    def check_group(self, size: int) -> None:
        if size > 1 and not self.splits:
            raise TrainerError(f"the model has no parallel layers to split among {size} workers")
        for name, split in self.splits.items():
            if split.units < size:
                raise TrainerError(
                    f"{name} has {split.units} {split.noun}, too few to split among {size} "
                    "workers; lower tensor_parallel"
                )

    def check_fit(self, outline: Mapping[str, str], source: str) -> None:
        for name in {**self.outline, **outline}:
            ours, theirs = self.outline.get(name, "absent"), outline.get(name, "absent")
            if ours != theirs:
                raise TrainerError(
                    f"{source} does not fit this model: {name} is {theirs} there and {ours} here"
                )

    def not_finite(self) -> str | None:
        """The name of a tensor that has become NaN or infinite, if any has."""
        for name, tensor in self.model.state_dict().items():
            if name not in self._unbounded and not _is_finite(tensor):
                return name
        for name, optimiser in self._optimiser_of.items():
            for key, value in optimiser.state.get(self.parameters[name], {}).items():
                if not _is_finite(value):
                    return f"the optimiser's {key} for {name}"
        return None

    def attach(self, peers: Group, on_input: Callable[[Tensor], None]) -> None:
        for layer in self._layers:
            layer.peers, layer.on_input = peers, on_input

    @contextlib.contextmanager
    def changing(self) -> Iterator[None]:
        """What an exception leaves half changed is never saved."""
        with signals.deferring_termination():
            was_half_changed, self.is_half_changed = self.is_half_changed, True
            yield
            self.is_half_changed = was_half_changed

    def common(self) -> Common:
        weights = self.model.state_dict()
        return {
            "step": self.step or 0,
            "outline": self.outline,
            "model": {key: each for key, each in weights.items() if key not in self._split_keys},
            "optimiser": {name: self._moments(name, split=False) for name in self._optimiser_of},
            "groups": [
                {**group, "params": None} for each in self.optimisers for group in each.param_groups
            ],
            "seed": self.seed,
            "skipped": self.skipped,
            "loader": self.loader.place if self.loader else None,
            "extras": {name: extra.state_dict() for name, extra in self._extras.items()},
        }

    def shard(self, span: Span) -> Shard:
        """Views, which the next step changes."""
        held = {
            (name, key): tensor.detach()
            for name in self.splits
            for key, tensor in {"": self.parameters[name], **self._moments(name, True)}.items()
        }
        return self.cut(held, self.span, span)

    def cut(self, shard: Shard, held: Span, wanted: Span) -> Shard:
        return {key: self.splits[key[0]].cut(each, held, wanted) for key, each in shard.items()}

    def load(self, common: Common, shards: Sequence[Shard], span: Span) -> None:
        """The shards, in order, make up the span. Nothing here waits for another worker."""
        with self.changing():
            self._load(common, shards)
            self.step, self.span = common["step"], span

    def _load(self, common: Common, shards: Sequence[Shard]) -> None:
        moments = {name: dict(each) for name, each in common["optimiser"].items()}
        for name, key in shards[0]:
            parts = [shard[name, key].to(self.device) for shard in shards]
            joined = torch.cat(parts, self.splits[name].dim)
            if key:
                moments[name][key] = joined
            else:
                _replace(self.parameters[name], joined)
        self.model.to(self.device).load_state_dict(common["model"], strict=False)
        for name, extra in self._extras.items():
            extra.load_state_dict(common["extras"][name])
        their_groups = iter(common["groups"])
        for optimiser, names in zip(self.optimisers, self._optimised, strict=True):
            ours = optimiser.state_dict()["param_groups"]
            saved = {
                "state": {i: moments[name] for i, name in enumerate(names) if moments[name]},
                "param_groups": [{**next(their_groups), "params": g["params"]} for g in ours],
            }
            optimiser.load_state_dict(saved)
            keep_types(optimiser, saved)
        # Older checkpoints lack these three.
        self.seed = common.get("seed", 0) if self._chosen_seed is None else self._chosen_seed
        self.skipped = common.get("skipped", 0)
        if self.loader:
            self.loader.place = common.get("loader")

    def begin_step(self) -> None:
        """Remember what a forward pass changes: running statistics, and the place in the data."""
        self._drop_gradients()
        buffers = map(self.model.get_buffer, self._buffer_names)
        extras = {name: copy.deepcopy(each.state_dict()) for name, each in self._extras.items()}
        self._undo = [(buffer, buffer.clone()) for buffer in buffers], extras

    @torch.no_grad()
    def share_buffers(self, world: Group, root: int) -> None:
        """All take one worker's, as under DistributedDataParallel. It is part of the step."""
        by_type: dict[torch.dtype, list[Tensor]] = {}
        for buffer in map(self.model.get_buffer, self._buffer_names):
            by_type.setdefault(buffer.dtype, []).append(buffer)
        for dtype, buffers in by_type.items():
            sizes = [buffer.numel() for buffer in buffers]
            if any(sizes):
                flat = torch.cat([buffer.flatten() for buffer in buffers]).view(torch.uint8)
                parts = torch.split(world.broadcast(flat, root).view(dtype), sizes)
                for buffer, part in zip(buffers, parts, strict=True):
                    buffer.copy_(part.view(buffer.shape))

    def apply_step(self) -> None:
        for optimiser in self.optimisers:
            optimiser.step()
        self.skipped = 0
        self._finish_step()

    def skip_step(self) -> None:
        """The extras and the loader move on, or the next step would get the same data."""
        self._drop_gradients()
        self._put_back_buffers()
        self.skipped += 1
        self._finish_step()

    def abandon_step(self) -> None:
        self._drop_gradients()
        if self._undo:
            with self.changing():
                self._put_back_buffers()
                for name, extra in self._extras.items():
                    extra.load_state_dict(self._undo[1][name])
                self._undo = None

    @contextlib.contextmanager
    def rehearsal(self, span: Span) -> Iterator[None]:
        """Lets a step run on the device, at the size that it will have, and leaves no trace."""
        whole = self.shard(WHOLE)
        for (name, _), tensor in self.cut(whole, WHOLE, span).items():
            _replace(self.parameters[name], tensor.to(self.device).contiguous())
        self.model.to(self.device)
        self.begin_step()
        yield
        self.abandon_step()
        for (name, _), tensor in whole.items():
            _replace(self.parameters[name], tensor)

        for twin in map(copy.copy, self.optimisers):
            first = twin.param_groups[0]
            scrap = nn.Parameter(first["params"][0].new_ones(2, 2, device=self.device))
            scrap.grad = torch.ones_like(scrap)
            twin.state, twin.param_groups = defaultdict(dict), [{**first, "params": [scrap]}]
            twin.step()
            decode(encode(twin.state_dict()))

    def _finish_step(self) -> None:
        self.step, self._undo = (self.step or 0) + 1, None
        if self.loader:
            self.loader.finish_step()

    @torch.no_grad()
    def _put_back_buffers(self) -> None:
        assert self._undo
        for name, (buffer, before) in zip(self._buffer_names, self._undo[0], strict=True):
            owner, _, leaf = name.rpartition(".")
            setattr(self.model.get_submodule(owner), leaf, buffer.copy_(before))

    def _drop_gradients(self) -> None:
        for parameter in self.parameters.values():
            parameter.grad = None

    def _moments(self, name: str, split: bool) -> dict[str, Any]:
        """The optimiser's entries for a parameter that are, or are not, split as it is."""
        parameter, chosen = self.parameters[name], {}
        optimiser = self._optimiser_of.get(name)
        for key, value in (optimiser.state.get(parameter, {}) if optimiser else {}).items():
            is_split = name in self.splits and isinstance(value, Tensor) and value.dim() > 0
            if is_split and value.shape != parameter.shape:
                raise TrainerError(
                    f"the optimiser's {key} for {name} cannot be split, as its shape is not the "
                    "parameter's; parallel layers need an elementwise optimiser, such as AdamW"
                )
            if is_split == split:
                chosen[key] = value
        return chosen

    def _optimised_names(self) -> list[list[str]]:
        names = {parameter: name for name, parameter in self.parameters.items()}
        try:
            return [
                [names[each] for group in optimiser.param_groups for each in group["params"]]
                for optimiser in self.optimisers
            ]
        except KeyError:
            raise TrainerError("the optimiser has a parameter that is not the model's") from None

    def _outline(self) -> dict[str, str]:
        """What another process's state must agree on to be loaded here.

        Checkpoints store these keys and values, and they are compared as text. Although an error
        may quote them, they are a stored format: to reword one makes old checkpoints unusable.
        """
        outline = {
            name: f"{list(each.shape)} of {each.dtype}"
            for name, each in self.model.state_dict().items()
            if isinstance(each, Tensor)
        }
        for name, split in self.splits.items():
            outline[name] += f" in {split.units} {split.noun}"
        outline["the optimiser"] = " and ".join(
            f"{type(each).__name__} with groups of {[len(g['params']) for g in each.param_groups]}"
            for each in self.optimisers
        )
        return outline | {f"the extra {name}": "present" for name in self._extras}


def _is_finite(value: object) -> bool:
    # Torch cannot test 8-bit floats.
    if not (isinstance(value, Tensor) and value.is_floating_point() and value.itemsize > 1):
        return True
    values = value.coalesce().values() if value.is_sparse else value
    return bool(values.isfinite().all())


def _replace(parameter: Tensor, data: Tensor) -> None:
    # Autograd remembers a parameter's shape while any old graph lives, unless its type changes.
    parameter.data = torch.empty(0, dtype=torch.complex64)
    parameter.data = data
