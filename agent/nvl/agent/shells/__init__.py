"""Commands, terminals and forwarded ports beside the node's run, for its user."""
