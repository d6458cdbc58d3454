"""What a warm spare does while it waits. The script's function would need a rank."""

import torch
from torch import nn

from nvl.trainer.commits.snapshots import Describer
from nvl.trainer.meeting import default_group
from nvl.trainer.meeting.layout import by_node
from nvl.trainer.meeting.mesh import Mesh
from nvl.trainer.transport import Transport


def rehearse(transport: Transport) -> None:
    """Train two tiny models in a group of one, so that torch loads all that it puts off."""
    from torch.distributed.checkpoint.state_dict import get_state_dict
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    device, mesh = transport.device, Mesh(by_node([""], 1), 0, transport, None)
    default_group.open_for(mesh)
    with torch.random.fork_rng([device] * (device.type == "cuda")):
        layers = [nn.TransformerEncoderLayer(4, 1, 4, device=device) for _ in range(2)]
        fully_shard(layers[0], mesh=init_device_mesh(device.type, (1,)))
        for model in (layers[0], nn.parallel.DistributedDataParallel(layers[1])):
            optimiser = torch.optim.AdamW(model.parameters())
            model(torch.ones(2, 4, device=device)).sum().backward()
            optimiser.step()
            get_state_dict(model, optimiser)
            optimiser.load_state_dict(optimiser.state_dict())
            Describer().describe("", next(model.parameters()))
    default_group.close(mesh, is_broken=False)
    mesh.close()
