"""A job's options, as the command, the controller and the agent all know them."""
