"""The most bytes that torch's CPU allocator holds at once, which no other load changes."""

from itertools import accumulate

from torch.profiler import ProfilerActivity, profile


def peak_of(work):
    """Above what was held before. Only this thread's allocations are seen."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        work()
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    return max(accumulate(e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())))
