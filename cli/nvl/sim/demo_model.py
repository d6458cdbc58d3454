"""What `nvlctl demo --training` trains: a small transformer under FSDP2, in its own loop."""

import os
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from nvl.trainer import Run, recoverable

_VOCABULARY, _WIDTH, _STEPS = 31, 32, 10**6
#: So that a person can follow it.
_PAUSE_SECONDS = 0.1


@recoverable(every=1, device="cpu")
def main(run: Run) -> None:
    torch.manual_seed(0)
    blocks = [nn.TransformerEncoderLayer(_WIDTH, 4, 64, batch_first=True) for _ in range(2)]
    model = nn.Sequential(
        nn.Embedding(_VOCABULARY, _WIDTH), *blocks, nn.Linear(_WIDTH, _VOCABULARY)
    )
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (*blocks, model):
        fully_shard(module, mesh=mesh)
    optimiser = torch.optim.AdamW(model.parameters(), lr=0.001)
    torch.manual_seed(dist.get_rank())
    for step in range(run.restore(model=model, optimiser=optimiser) + 1, _STEPS):
        # It learns a cipher.
        tokens = torch.randint(_VOCABULARY, (8, 16))
        loss = nn.functional.cross_entropy(model(tokens).mT, tokens * 7 % _VOCABULARY)
        torch.autograd.backward(loss)
        optimiser.step()
        optimiser.zero_grad()
        run.commit(step)
        print(f"{time.time()} {run.generation} {step} {loss.item():.4f} {os.getpid()}", flush=True)
        time.sleep(_PAUSE_SECONDS)


if __name__ == "__main__":
    main()
