"""The sizes that arrays are padded to, so that similar inputs reuse one compiled program."""

# For arrays up to each limit: how many evenly spaced padded sizes lie between one power of two and
# the next. Padding a small array costs less than a compilation ever does, so small sizes are few.
SIZES_PER_DOUBLING = {1024: 1, 4096: 2}
# The same for larger arrays, which are then padded by less than a quarter.
MAX_SIZES_PER_DOUBLING = 4


def power_of_two(size: int) -> int:
    """The smallest power of two that is at least `size`."""
    return 1 << max(int(size) - 1, 0).bit_length()


def padded_size(size: int, least: int = 1) -> int:
    """The smallest padded size that is at least `size` and at least `least`.

    >>> [padded_size(size) for size in (0, 3, 600, 1100, 8064, 8200)]
    [1, 4, 1024, 1536, 8192, 10240]
    """
    size = max(int(size), least)
    counts = (count for limit, count in SIZES_PER_DOUBLING.items() if size <= limit)
    per_doubling = next(counts, MAX_SIZES_PER_DOUBLING)
    spacing = max(power_of_two(size) // (2 * per_doubling), 1)
    return -(-size // spacing) * spacing  # rounded up to a multiple of the spacing
