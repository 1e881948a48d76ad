"""Counts, sizes and times as people read them."""


def counted(count: float, noun: str) -> str:
    """Such as "1 worker" or "3 workers"."""
    return f"{count:,.0f} {noun}{'' if round(count) == 1 else 's'}"


def size_in_words(size: int) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"


def time_in_words(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 90 * 60 else f"{seconds / 3600:.1f} h"
