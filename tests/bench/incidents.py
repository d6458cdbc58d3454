"""Seeded incidents on simulated racks: whom nvlctl blames, and whom failing on any Xid would."""

import random
import tempfile
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from nvl.common.nvl72 import GPU_ADDRESSES
from nvl.options.spec import JobSpec
from nvl.sim.gpu_faults import xid_line
from tests.support.kernel_lines import LOST_AT_PROBE
from tests.support.trays import Trays

ECHO = "RLW_SRC_TRACK Nonfatal XC1 i0 Link {:02} (0x04082907 0x00000008 0x00000000 0x00000000)"
RESET = "GPU recovery action changed from 0x0 (None) to 0x1 (GPU Reset Required)"


@dataclass
class Cause:
    kind: str
    #: The alert that should name it, and words that its summary should hold. None for no alert.
    alert: tuple | None = None
    words: tuple = ()
    #: The nodes that it touches without being their fault.
    bystanders: list = field(default_factory=list)


def echo(fleet, rng, trays):
    """What a lost GPU or link makes its peers log, some of them before it is heard of itself."""
    for tray in trays:
        gpus = [gpu for gpu in range(4) if rng.random() < 0.9]
        lines = [xid_line(gpu, 145, ECHO.format(rng.randrange(18))) for gpu in gpus]
        lines += [xid_line(gpu, 45, "pid=60110, name=python, Ch 00000008") for gpu in gpus[:2]]
        fleet.at(rng.uniform(0, 2.5), fleet.kernel_logs, tray, lines)


def gpu_fault(fleet, rng, rack, tray):
    gpu, how, start = rng.randrange(4), rng.randrange(4), rng.uniform(0.5, 1.5)
    if how < 2:
        fleet.at(start, fleet.strike, tray, is_logged=how == 0, gpu=gpu, gpu_lost=True)
    elif how == 2:
        lines = [line.format(GPU_ADDRESSES[gpu]) for line in LOST_AT_PROBE]
        fleet.at(start, fleet.kernel_logs, tray, lines)
    else:
        lines = [xid_line(gpu, rng.choice([48, 62, 64, 95, 119, 120, 140]), "pid=7")]
        fleet.at(start, fleet.kernel_logs, tray, [*lines, xid_line(gpu, 154, RESET)])
    if rng.random() < 0.5:
        echo(fleet, rng, [other for other in fleet.rack(rack) if other is not tray])
    return Cause("GPU", ("NodeFailed", tray.name), (GPU_ADDRESSES[gpu],))


def link_fault(fleet, rng, rack, tray):
    gpu, link, is_logged = rng.randrange(4), rng.randrange(18), rng.random() < 0.8
    fleet.at(
        rng.uniform(0.5, 1.5), fleet.strike, tray, gpu=gpu, link_down=link, is_logged=is_logged
    )
    echo(fleet, rng, [other for other in fleet.rack(rack) if other is not tray])
    return Cause("link", ("NodeFailed", tray.name), (GPU_ADDRESSES[gpu], f"NVLink {link} "))


def chip_fault(fleet, rng, rack, _tray):
    """Reports straggle, some nodes' logs are lost, and up to three nodes are cut off for a time."""
    chip, spread = rng.randrange(18), rng.choice([0.05, 0.5, 2, 5])
    for tray in rng.sample(fleet.rack(rack), rng.randrange(4)):
        fleet.cut_off([tray.name])
        fleet.at(rng.uniform(5, 25), fleet.reconnect, [tray.name])
    for tray in fleet.rack(rack):
        how = {"is_logged": rng.random() < 0.85, "sampled_after": rng.random()}
        fleet.at(0.5 + rng.uniform(0, spread), fleet.strike, tray, switch_chip=chip, **how)
    return Cause("switch chip", ("RackFabricFault", f"r{rack}"), (f"chip {chip} ",))


def application_error(fleet, rng, rack, _tray):
    code, trays = (
        rng.choice([13, 31, 43, 45, 69, 94]),
        rng.sample(fleet.rack(rack), rng.randint(1, 16)),
    )
    for tray in trays:
        lines = [xid_line(rng.randrange(4), code, "pid=41, name=python")] * rng.choice([1, 3, 200])
        fleet.at(rng.uniform(0, 2), fleet.kernel_logs, tray, lines)
        fleet.at(rng.uniform(2, 3), fleet.exit, [tray.name], 1)
    return Cause("application error", bystanders=trays)


def reboot_wave(fleet, rng, rack, _tray):
    """Some nodes log a lost link as they go down."""
    for tray in fleet.rack(rack):
        start = rng.uniform(0, 5)
        if rng.random() < 0.1:
            line = xid_line(0, 149, "NETIR_LINK_EVT Fatal XC0 i0 Link 03 (0x00f00011 0x00000000)")
            fleet.at(start, tray.log, [line])
        fleet.at(start, fleet.power_cycle, tray, rng.uniform(5, 40), rng.uniform(10, 120))
    return Cause("reboot wave", bystanders=fleet.rack(rack))


KINDS = (gpu_fault, link_fault, chip_fault, application_error, reboot_wave)


def play(seed):
    """Every sixth is a pair: in one rack half the time, unless it has a wave or two chips."""
    rng = random.Random(seed)
    kinds = [rng.choice(KINDS) for _ in range(2)] if seed % 6 == 5 else [KINDS[seed % 6]]
    may_share = reboot_wave not in kinds and kinds != [chip_fault] * 2
    racks = [1, 1 if may_share and rng.random() < 0.5 else 2]
    with tempfile.TemporaryDirectory(prefix="nvlctl-bench-") as folder:
        fleet = Trays(Path(folder), 2)
        for name in ("one", "two"):
            fleet.submit(JobSpec(name, "ana", 16, ("train",)))
        causes = [
            stage(fleet, rng, rack, fleet.rack(rack)[victim])
            for stage, rack, victim in zip(kinds, racks, rng.sample(range(18), 2), strict=False)
        ]
        fleet.play()
    return fleet, causes


def score(causes, blamed):
    """`blamed` gives the summary of each alert, by its name and part."""
    stray = blamed.keys() - {cause.alert for cause in causes}
    wrong = {part for name, part in stray if name == "NodeFailed"}
    tally = Counter(alerts=len(blamed), healthy_failed=len(wrong), causes=len(causes))
    for cause in causes:
        if cause.alert:
            summary = f"{blamed.get(cause.alert, '')} "
            is_named = all(word in summary for word in cause.words)
        else:
            parts = {part for tray in cause.bystanders for part in (tray.name, tray.name[:2])}
            is_named = not any(part in parts for _, part in stray)
        tally["named" if is_named else f"missed: {cause.kind}"] += 1
    return tally


def measure(seeds):
    """Returns our tally and the baseline's."""
    ours, baseline = Counter(), Counter()
    for seed in seeds:
        fleet, causes = play(seed)
        ours += score(causes, {key: a.annotations["summary"] for key, a in fleet.blamed().items()})
        # It gets credit for the right node, whatever it would say of it.
        words = " ".join(word for cause in causes for word in cause.words)
        noisy = [
            name for name, tray in fleet.nodes.items() if any("Xid (" in x for x in tray.lines)
        ]
        baseline += score(causes, {("NodeFailed", name): words for name in noisy})
    return ours, baseline
