"""Keeping a step's state: in memory, on another node, and on disk."""
