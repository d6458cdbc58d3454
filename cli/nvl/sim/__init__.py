"""Simulated hardware, and a local cluster of real services on top of it."""
