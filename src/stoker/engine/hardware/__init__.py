"""Devices, precision, ranks and replicas."""
