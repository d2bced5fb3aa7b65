"""The sizes that arrays are padded to, so that similar inputs share a compiled program."""

# Padding a small array costs less than a compilation ever does, so the rungs start far apart.
RUNGS_TO_A_DOUBLING = {1024: 1, 4096: 2}
MOST_RUNGS_TO_A_DOUBLING = 4


def power_of_two(size: int) -> int:
    """The least one that is at least `size`."""
    return 1 << max(int(size) - 1, 0).bit_length()


def rung(size: int, least: int = 1) -> int:
    """The next size up the ladder.

    >>> [rung(size) for size in (0, 3, 600, 1100, 8064, 8200)]
    [1, 4, 1024, 1536, 8192, 10240]
    """
    size = max(int(size), least)
    rungs = (count for limit, count in RUNGS_TO_A_DOUBLING.items() if size <= limit)
    spacing = max(power_of_two(size) // (2 * next(rungs, MOST_RUNGS_TO_A_DOUBLING)), 1)
    return -(-size // spacing) * spacing
