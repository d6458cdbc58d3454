"""A script in the manner of torchtitan or Megatron, which recovers in place.

    nvlctl job submit --name lm --nodes 4 --spares 1 --recovery in-place --warm-spares \\
        --chdir examples -- python -m nvl.trainer sharded.py

Such a script has a trainer class, builds its model on the meta device, and gives its checkpointer a
dict of objects that have a state. The lines marked `nvl` take the place of `init_process_group` and
of that checkpointer. It also runs under torchrun.
"""

import argparse
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.checkpoint import state_dict as states
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from nvl.trainer import Run, recoverable  # nvl

VOCABULARY, LENGTH, WIDTH, ROWS = 31, 16, 32, 8


class Optimisers:
    """One for each part of the model, with their state by the parameters' names."""

    def __init__(self, parts: list[nn.Module]) -> None:
        self.pairs = [(part, torch.optim.AdamW(part.parameters(), lr=0.01)) for part in parts]

    def step(self) -> None:
        for _, optimiser in self.pairs:
            optimiser.step()
            optimiser.zero_grad()

    def state_dict(self) -> list[Any]:
        return [states.get_optimizer_state_dict(*pair) for pair in self.pairs]

    def load_state_dict(self, saved: list[Any]) -> None:
        for pair, state in zip(self.pairs, saved, strict=True):
            states.set_optimizer_state_dict(*pair, state)


class Pretraining:
    def __init__(self, device: torch.device, replicas: int) -> None:
        shape = replicas, dist.get_world_size() // replicas
        mesh = init_device_mesh(device.type, shape, mesh_dim_names=("replicate", "shard"))
        with torch.device("meta"):
            blocks = [nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU()) for _ in range(2)]
            ends = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY)
            self.model = nn.Sequential(ends[0], *blocks, ends[1])
        for module in (*blocks, self.model):
            fully_shard(module, mesh=mesh)
        self.model.to_empty(device=device)
        torch.manual_seed(mesh["shard"].get_local_rank())
        for parameter in self.model.parameters():
            nn.init.normal_(parameter.detach().to_local(), std=0.2)
        self.optimisers, self.device = Optimisers([self.model]), device
        self.data = torch.Generator().manual_seed(dist.get_rank())
        self.step = self.tokens_seen = 0
        self.states = {"model": self.model, "optimisers": self.optimisers, "data": self.data}

    def train_step(self) -> Tensor:
        first = torch.randint(VOCABULARY, (ROWS, 1), generator=self.data)
        tokens = ((first + torch.arange(LENGTH + 1)) % VOCABULARY).to(self.device)
        scores = self.model(tokens[:, :-1].flatten())
        loss = nn.functional.cross_entropy(scores, tokens[:, 1:].flatten())
        loss.backward()
        self.optimisers.step()
        self.step, self.tokens_seen = self.step + 1, self.tokens_seen + ROWS * LENGTH
        return loss.detach()

    def state_dict(self) -> dict[str, int]:
        return {"step": self.step, "tokens_seen": self.tokens_seen}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.step, self.tokens_seen = state["step"], state["tokens_seen"]


def main(run: Run, arguments: argparse.Namespace) -> None:  # nvl
    training = Pretraining(run.device, arguments.replicas)
    run.restore(**training.states, progress=training)  # nvl
    while training.step < arguments.steps:
        loss = training.train_step()
        run.commit(training.step)  # nvl
        if dist.get_rank() == 0 and training.step % 10 == 0:
            print(f"step {training.step} loss {loss.item()}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--replicas", type=int, default=1)
    parser.add_argument("--checkpoints", help="a folder that all nodes share")
    parser.add_argument("--device", help="by default, the worker's GPU")
    options = parser.parse_args()
    recoverable(checkpoints=options.checkpoints, device=options.device)(main)(options)  # nvl
