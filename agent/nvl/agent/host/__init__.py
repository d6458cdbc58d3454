"""Checking the host around the GPUs: its disks, mounts, memory and NICs' PCIe links."""
