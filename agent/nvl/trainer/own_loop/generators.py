"""The state of random generators, in the form of any other state."""

import random
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch


@dataclass
class Generator:
    state_dict: Callable[[], Any]
    load_state_dict: Callable[[Any], object]


def adapt(thing: Any) -> Generator | None:
    """None if it is no generator."""
    if isinstance(thing, random.Random):
        return Generator(thing.getstate, thing.setstate)
    if hasattr(thing, "bit_generator"):
        bits = thing.bit_generator
        return Generator(lambda: bits.state, lambda state: setattr(bits, "state", state))
    if isinstance(thing, torch.Generator) or type(thing).__name__ == "RandomState":
        return Generator(thing.get_state, thing.set_state)
    return None


def capture(device: torch.device) -> dict[str, Any]:
    """Of the global ones."""
    state = {"python": random.getstate(), "cpu": torch.get_rng_state()}
    if numpy := sys.modules.get("numpy"):
        state["numpy"] = numpy.random.get_state()
    if device.type == "cuda":
        state["cuda"] = torch.cuda.get_rng_state(device)
    return state


def load(state: dict[str, Any], device: torch.device) -> None:
    random.setstate(state["python"])
    torch.set_rng_state(state["cpu"])
    if "numpy" in state:
        sys.modules["numpy"].random.set_state(state["numpy"])
    if device.type == "cuda" and "cuda" in state:
        torch.cuda.set_rng_state(state["cuda"], device)


def spare_from(loader: Any) -> None:
    """A StatefulDataLoader draws a seed to take up an epoch, which an undisturbed run does not."""
    make = loader._get_iterator

    def make_once() -> Any:
        del loader._get_iterator
        with torch.random.fork_rng(devices=[]):
            return make()

    loader._get_iterator = make_once
