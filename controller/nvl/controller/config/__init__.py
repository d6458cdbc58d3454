"""The config files of the controller and its telemetry workers."""
