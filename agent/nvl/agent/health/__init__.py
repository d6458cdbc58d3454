"""The node's health as a whole, from its kernel log, GPUs and NICs."""
