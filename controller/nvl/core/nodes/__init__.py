"""Nodes and racks: health, blame, and the return to service."""
