"""The services that people call, and the messages that show them the cluster."""
