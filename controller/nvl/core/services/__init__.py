"""Inference services: replicas that fail apart, and are changed one at a time."""
