"""Seconds and bytes: what kernels, collectives and buffers cost on a cluster."""

from costmodel.collectives import collective_time

__all__ = ["collective_time"]
