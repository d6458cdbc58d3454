"""Pipeline parallelism: each rank has a stage of its own. It knows nothing of nvlctl."""

import hashlib

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

STEPS, WIDTH, MICROBATCHES = 12, 16, 4

dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(rank)
layers = nn.Sequential(nn.Linear(WIDTH, 20 + rank), nn.Tanh(), nn.Linear(20 + rank, WIDTH))
optimiser = torch.optim.AdamW(layers.parameters(), lr=0.01)
stage = PipelineStage(layers, rank, world, torch.device("cpu"))
schedule = Schedule1F1B(stage, MICROBATCHES, loss_fn=nn.functional.mse_loss)

for step in range(1, STEPS + 1):
    rows = torch.randn(8, WIDTH, generator=torch.Generator().manual_seed(step))
    optimiser.zero_grad()
    schedule.step(*[rows] * (rank == 0), target=rows.cos() if rank == world - 1 else None)
    optimiser.step()
    if rank == 0:
        print(f"step {step} done", flush=True)

own = hashlib.sha256(nn.utils.parameters_to_vector(layers.parameters()).detach().numpy())
dist.all_gather_object(every := [None] * world, own.hexdigest()[:8])
if rank == 0:
    print("FINAL", *every, flush=True)
dist.destroy_process_group()
