"""Where inputs come in: people's commands, agents' reports and a facility's signals."""
