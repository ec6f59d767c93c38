"""Devices and processes, and all tuning for one kind of back end."""

__all__ = [
    "backend",
    "compiler",
    "control_flow",
    "fingerprints",
    "host_heap",
    "layout",
    "packing",
    "processes",
    "program_bytes",
    "programs",
    "sharding",
    "shuffle",
]
