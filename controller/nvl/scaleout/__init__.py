"""Judges scale-out links from their counters, with no I/O."""
