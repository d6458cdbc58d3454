"""Counting the tiers, switch chips and cables of a non-blocking scale-out network."""

from dataclasses import dataclass


@dataclass(frozen=True)
class FatTree:
    rails: int
    planes: int
    #: Ports on a chip, at one plane's speed.
    radix: int
    tiers: int
    chips: int
    #: Between switches. One cable bundles a link of each plane.
    cables: int


def design(endpoints: int, ports: int, rails: int, planes: int) -> FatTree:
    """Planes split each port into slower ones, and rails split the endpoints: both save tiers.

    `ports` is at least 4. Chips are counted as if every port were used.
    """
    radix, tiers = ports * planes, 1
    while 2 * (radix // 2) ** tiers * rails < endpoints:
        tiers += 1
    chips_a_plane = max(min(rails, endpoints), -(-(2 * tiers - 1) * endpoints // radix))
    return FatTree(rails, planes, radix, tiers, planes * chips_a_plane, (tiers - 1) * endpoints)
