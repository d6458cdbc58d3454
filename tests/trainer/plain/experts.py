"""Expert parallelism: each rank has an expert of its own, and tokens reach it by all-to-all.

It knows nothing of nvlctl.
"""

import hashlib

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.nn.functional import all_to_all_single

STEPS, WIDTH, TOKENS = 12, 16, 24

dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
router = nn.parallel.DistributedDataParallel(nn.Linear(WIDTH, world))
torch.manual_seed(1 + rank)
expert = nn.Sequential(nn.Linear(WIDTH, 32), nn.GELU(), nn.Dropout(0.1), nn.Linear(32, WIDTH))
optimisers = [torch.optim.AdamW(part.parameters(), lr=0.01) for part in (router, expert)]

for step in range(1, STEPS + 1):
    tokens = torch.randn(TOKENS, WIDTH)
    gate, choice = router(tokens).softmax(-1).max(-1)
    order, leaving = choice.argsort(stable=True), choice.bincount(minlength=world)
    dist.all_to_all_single(coming := torch.empty_like(leaving), leaving)
    sizes = coming.tolist(), leaving.tolist()
    arrived = all_to_all_single(torch.empty(sum(sizes[0]), WIDTH), tokens[order], *sizes)
    answers = all_to_all_single(torch.empty_like(tokens), expert(arrived), *sizes[::-1])
    (answers * gate[order, None] - tokens[order].sin()).square().mean().backward()
    for optimiser in optimisers:
        optimiser.step()
        optimiser.zero_grad()
    if rank == 0:
        print(f"step {step} done", flush=True)

own = nn.utils.parameters_to_vector([*router.parameters(), *expert.parameters()]).detach()
dist.all_gather(every := [torch.empty_like(own) for _ in range(world)], own)
if rank == 0:
    print("FINAL", hashlib.sha256(torch.cat(every).numpy()).hexdigest(), flush=True)
dist.destroy_process_group()
