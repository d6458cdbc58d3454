"""The agent's gRPC streams to the controller."""
