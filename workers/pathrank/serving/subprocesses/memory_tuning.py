"""The settings of the garbage collector and the allocator in a long-running process."""

import gc


def tune_memory() -> None:
    """Configure the garbage collector and the allocator for batch processing. Call this once startup is complete."""
    # A batch creates thousands of short-lived objects and few reference cycles, so frequent collections find nothing.
    gc.freeze()
    gc.set_threshold(50_000)
    # Freeing one large block raises glibc's mmap and trim thresholds (see mallopt(3)). Otherwise buffers are returned
    # to the kernel after each use, which costs about 30 page faults per request.
    bytes(8 * 1024 * 1024)
