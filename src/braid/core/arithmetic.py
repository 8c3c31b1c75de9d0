"""Integer rounding, by name."""


def ceil_div(count: int, size: int) -> int:
    """Returns how many groups of this size it takes to hold `count` things."""
    return (count + size - 1) // size


def round_up(count: int, multiple: int) -> int:
    return ceil_div(count, multiple) * multiple


def round_down(count: int, multiple: int) -> int:
    return count // multiple * multiple
