"""Measures the host's current speed, to distinguish a busy host from a performance regression."""

import json
import timeit
from statistics import median

_ROWS = [{"id": str(index), "values": [1.0, 2.0, index]} for index in range(2000)]


def measure_calibration_ms() -> float:
    """Return the median duration, in milliseconds, of a fixed Python workload that does not use pathrank."""
    durations = timeit.repeat(lambda: json.loads(json.dumps(_ROWS)), number=1, repeat=50)
    return 1000 * median(durations)
