"""Every decision of the controller, with no clock, randomness or I/O. Start at `step`."""
