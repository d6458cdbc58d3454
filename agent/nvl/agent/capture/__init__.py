"""Recording what the agent reads on a machine, and replaying it through the same readers."""
