"""Choosing a few of many frames."""


def spread(start: int, stop: int, limit: int) -> list[int]:
    """At most `limit` of the numbers from `start` up to `stop`, evenly apart."""
    count = min(stop - start, max(limit, 1))
    return [start + (stop - start) * step // count for step in range(count)]
