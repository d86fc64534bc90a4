"""Looks at a machine and writes down what it finds. It judges nothing and changes nothing."""

from fulltilt.doctor.probe.survey import take_snapshot

__all__ = ["take_snapshot"]
