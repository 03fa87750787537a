"""Rounding to whole pages, tiles and blocks."""


def cdiv(length: int, unit: int) -> int:
    """How many units hold `length`."""
    return (length + unit - 1) // unit


def round_up(length: int, unit: int) -> int:
    return cdiv(length, unit) * unit


def round_down(length: int, unit: int) -> int:
    return length - length % unit
