"""Alerts, the silences that mute them, and the brakes on automation."""
