"""Selection of the shadow requests whose latency is measured for the latency gate."""

from collections import Counter
from random import Random

_WINDOW_SECONDS = 60
_TARGET_SAMPLES_PER_SECOND = 2


class TimingSample:
    """Samples requests separately for each model version, in windows of one minute.

    The first `min_sample_count` requests of a window are always selected, so that a single burst gives the gate enough
    samples. Later ones are selected at random, about two for each second that has requests, regardless of their
    position in a burst. A timed request costs several times the CPU of a batched one.
    """

    def __init__(self, min_sample_count: int, rng: Random) -> None:
        self._min_sample_count = min_sample_count
        self._rng = rng
        self._request_counts: Counter[str] = Counter()
        # The whole seconds of the window in which a request arrived.
        self._active_seconds: set[int] = set()
        self._window_started_at = float("-inf")

    def should_sample(self, version: str, now: float) -> bool:
        """Count one request for the model `version`, and return whether to time it. `now` is a monotonic time."""
        if now - self._window_started_at >= _WINDOW_SECONDS:
            self._request_counts.clear()
            self._active_seconds.clear()
            self._window_started_at = now
        self._active_seconds.add(int(now))
        request_count = self._request_counts[version] + 1
        self._request_counts[version] = request_count
        if request_count <= self._min_sample_count:
            return True
        target_sample_count = _TARGET_SAMPLES_PER_SECOND * len(self._active_seconds)
        return self._rng.random() * request_count < target_sample_count
