"""Multiplies matrices on every GPU, and all-reduces between nodes.

The site's own Python runs this, so it needs only torch. It ends with `result: DIGEST TFLOPS`, or
with `wrong: CAUSE` if the hardware miscalculated.

The inputs are multiples of 1/128, so that every partial sum is exact in float32. The result then
does not depend on the order of the additions, and nodes with different libraries still agree.
"""

from __future__ import annotations

import argparse
import hashlib
import json
import os
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import torch
import torch.distributed as dist

BATCH = 16


class Wrong(Exception):
    pass


def seeded(seed: bytes, size: int) -> torch.Tensor:
    """Torch's own generators may change between its versions."""
    data = bytearray(hashlib.shake_128(seed).digest(size * size))
    return torch.frombuffer(data, dtype=torch.int8).view(size, size)


def bytes_of(tensor: torch.Tensor) -> bytearray:
    data = bytearray(tensor.numel() * tensor.element_size())
    torch.frombuffer(data, dtype=torch.uint8).copy_(tensor.view(torch.uint8).flatten())
    return data


def name_of(device: torch.device) -> str:
    return f"GPU {device.index}" if device.type == "cuda" else "the CPU"


def now(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def repeat(a: torch.Tensor, b: torch.Tensor, seconds: float) -> tuple[torch.Tensor, list[float]]:
    """The product, and the seconds that one took in each batch."""
    first = torch.mm(a, b)
    products = [torch.empty_like(first) for _ in range(BATCH)]
    times: list[float] = []
    end = now(a.device) + seconds
    while not times or now(a.device) < end:
        for product in products:
            product.zero_()
        start = now(a.device)
        for product in products:
            torch.mm(a, b, out=product)
        times.append((now(a.device) - start) / BATCH)
        if not all(torch.equal(p.view(torch.uint8), first.view(torch.uint8)) for p in products):
            raise Wrong(f"{name_of(a.device)} gave different results for one {a.dtype} product")
    return first, times


def multiply(device: torch.device, inputs: list[torch.Tensor], seconds: float) -> tuple[str, float]:
    """The digest of the products, and the TFLOP/s in bfloat16."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
    digest, tflops = hashlib.sha256(), 0.0
    for dtype in (torch.bfloat16, torch.float16, torch.float32):
        a, b = (matrix.to(device).to(dtype) / 128 for matrix in inputs)
        product, times = repeat(a, b, seconds if dtype is torch.bfloat16 else 0)
        digest.update(bytes_of(product))
        if dtype is torch.bfloat16:
            # A GPU slows as it heats, which should count. A CPU is slowed by its other users.
            usual = statistics.median(times) if device.type == "cuda" else min(times)
            tflops = 2 * len(a) ** 3 / usual / 1e12
    return digest.hexdigest()[:32], tflops


def agreed(results: dict[str, tuple[str, float]]) -> tuple[str, float]:
    groups: dict[str, list[str]] = {}
    for name, (digest, _) in results.items():
        groups.setdefault(digest, []).append(name)
    odd, *others = sorted(groups.values(), key=len)
    if others:
        raise Wrong(
            f"the products of {', '.join(odd)} differ from those of {', '.join(others[-1])}"
        )
    return next(iter(groups)), min(tflops for _, tflops in results.values())


def with_other_nodes(
    devices: list[torch.device], result: tuple[str, float], size: int, wait_seconds: float
) -> tuple[str, float]:
    rank, nodes = int(os.environ["NODE_RANK"]), int(os.environ["NNODES"])
    host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    timeout = timedelta(seconds=wait_seconds)
    store = dist.TCPStore(host, port, nodes, rank == 0, timeout)  # type: ignore[attr-defined]
    node = os.environ.get("NVL_NODE", f"rank {rank}")
    store.set(f"result{rank}", json.dumps([node, len(devices), *result]))
    everyone = [json.loads(store.get(f"result{other}")) for other in range(nodes)]
    backend = "nccl" if devices[0].type == "cuda" else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=nodes, timeout=timeout)
    pattern, wrong = seeded(b"sum", size), []
    for device in devices[: min(count for _, count, _, _ in everyone)]:
        if device.type == "cuda":
            torch.cuda.set_device(device)
        values = pattern.to(device).float()
        total = values * (rank + 1)
        dist.all_reduce(total, group=dist.new_group(timeout=timeout))
        if not torch.equal(total, values * (nodes * (nodes + 1) // 2)):
            wrong.append(name_of(device))
    # Only now may a node leave: the others would report a lost peer, and hide the cause.
    dist.destroy_process_group()
    result = agreed({name: (digest, tflops) for name, _, digest, tflops in everyone})
    if wrong:
        raise Wrong(f"the all-reduce gave a wrong sum on {', '.join(wrong)} of {node}")
    return result


def find_devices(use_cpu: bool) -> list[torch.device]:
    if not use_cpu and torch.cuda.is_available():
        return [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    if not use_cpu and os.path.exists("/dev/nvidiactl"):
        sys.exit(f"this node has NVIDIA's driver, but torch {torch.__version__} finds no GPU")
    torch.set_num_threads(1)
    return [torch.device("cpu")]


def main() -> None:
    parser = argparse.ArgumentParser(prog="nvl-check torch --")
    parser.add_argument("--size", type=int)
    parser.add_argument("--seconds", type=float)
    parser.add_argument("--wait", type=float, default=120)
    parser.add_argument("--cpu", action="store_true")
    flags = parser.parse_args()
    devices = find_devices(flags.cpu)
    size, seconds = (8192, 30) if devices[0].type == "cuda" else (256, 1)
    size, seconds = flags.size or size, flags.seconds or seconds
    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
    torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
    print(f"torch {torch.__version__}, matrices of {size} x {size}")
    inputs = [seeded(b"a", size), seeded(b"b", size)]
    with ThreadPoolExecutor(len(devices)) as pool:
        running = {name_of(d): pool.submit(multiply, d, inputs, seconds) for d in devices}
    results = {name: future.result() for name, future in running.items()}
    for name, (digest, tflops) in results.items():
        print(f"{digest} from {name}, at {tflops:.4g} TFLOP/s")
    result = agreed(results)
    if int(os.environ.get("NNODES", 1)) > 1:
        result = with_other_nodes(devices, result, size, flags.wait)
    print(f"result: {result[0]} {result[1]:.{1 if result[1] >= 100 else 6}f}")


if __name__ == "__main__":
    try:
        main()
    except Wrong as error:
        sys.exit(f"wrong: {error}")
