"""Keeping running jobs going through faults, crashes, drains and restores."""
