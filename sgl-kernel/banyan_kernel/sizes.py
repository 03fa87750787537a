"""Arithmetic on sizes, for launchers that cannot import Triton's."""


def cdiv(size: int, unit: int) -> int:
    """How many units cover the size."""
    return (size + unit - 1) // unit


def round_up(size: int, unit: int) -> int:
    return cdiv(size, unit) * unit
