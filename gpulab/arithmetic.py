"""The rounding that sizes and grids need."""


def ceil_div(count: int, size: int) -> int:
    """How many pieces of `size` it takes to cover `count`."""
    return (count + size - 1) // size


def round_up(count: int, multiple: int) -> int:
    return (count + multiple - 1) // multiple * multiple


def power_of_two_above(n: int) -> int:
    """The least one that is not below n."""
    return 1 << max(n - 1, 0).bit_length()
