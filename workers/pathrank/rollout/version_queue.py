"""Spreads a periodic check of many models over several iterations."""

from collections.abc import Collection


class VersionQueue:
    """Cycles through model versions in batches. Empty ones extend a cycle to `min_cycle_batches`."""

    def __init__(self, batch_size: int, min_cycle_batches: int = 1) -> None:
        self._batch_size = batch_size
        self._min_cycle_batches = min_cycle_batches
        self._unchecked_versions: list[str] = []
        self._batches_until_cycle = 0

    def take_batch(self, versions: Collection[str]) -> list[str]:
        """Return the next batch, without those that have left `versions`. A new cycle covers all of `versions`."""
        self._batches_until_cycle -= 1
        if not self._unchecked_versions and self._batches_until_cycle <= 0:
            self._unchecked_versions = list(versions)
            self._batches_until_cycle = self._min_cycle_batches
        batch = self._unchecked_versions[: self._batch_size]
        del self._unchecked_versions[: self._batch_size]
        return [version for version in batch if version in versions]
