"""The most memory that tensors hold at once, by the allocator's own account."""

import torch
from accelerate.utils import patch_environment
from torch._C._profiler import _EventType
from torch.profiler import ProfilerActivity, profile


def _allocations(events):
    for event in events:
        if event.tag == _EventType.Allocation:
            yield event.extra_fields
        else:
            yield from _allocations(event.children)


def peak_bytes(work, on_gpu=False):
    """Of the tensors that `work` makes. Those that are mapped from a file do not count."""
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return torch.cuda.max_memory_allocated() - before
    # The profiler sees only this thread.
    with (
        patch_environment(HF_DEACTIVATE_ASYNC_LOAD="1"),
        profile(activities=[ProfilerActivity.CPU], profile_memory=True) as record,
    ):
        work()
    sizes, held, peak = {}, 0, 0
    for change in _allocations(record.profiler.kineto_results.experimental_event_tree()):
        held -= sizes.pop(change.ptr, 0)
        if change.alloc_size > 0 and change.total_allocated:  # a mapping has no running total
            sizes[change.ptr] = change.alloc_size
            held += change.alloc_size
            peak = max(peak, held)
    return peak
