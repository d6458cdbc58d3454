"""The services that agents and telemetry workers call."""
