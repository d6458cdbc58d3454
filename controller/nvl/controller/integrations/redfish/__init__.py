"""Nodes' BMCs, over Redfish."""
