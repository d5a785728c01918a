"""The features of a request's nodes, flattened for vectorized lookups."""

from collections.abc import Collection, Iterable, Sequence
from functools import cached_property
from itertools import accumulate, chain, compress, count

import numpy as np

from pathrank_models.arrays import FloatArray, IntArray, to_int_array
from pathrank_models.graph.normalization import are_names_normalized, normalize_name
from pathrank_schemas.decoding import get_feature_scales
from pathrank_schemas.inbound import Features


class ItemFeatures:
    """The features of several items, concatenated in item order, without duplicates within an item.

    Attributes:
        names: The feature names of all items, in NFC.
        scales: The scale of each entry of `names`. It may be None if every scale is 1.
        counts: For each item, its number of entries in `names`.
        max_count: The largest number of features that the request lists for one item, including duplicates.
    """

    def __init__(self, features_by_item: Sequence[Features | None]) -> None:
        names_by_item: Sequence[Collection[str]] = [features or () for features in features_by_item]
        self.names = list(chain.from_iterable(names_by_item))
        self.scales: FloatArray | None = None
        self.counts = list(map(len, names_by_item))
        self.max_count = max(self.counts, default=0)

        # The common case is lists of NFC names without duplicates, which need no conversion to a dictionary per item.
        has_scales = dict in map(type, names_by_item)
        is_normalized = are_names_normalized(self.names)
        if has_scales or not is_normalized or len(self.names) != sum(map(len, map(set, names_by_item))):
            get_scales = get_feature_scales if is_normalized else get_normalized_scales
            scales_by_item = [get_scales(features or []) for features in features_by_item]
            self.names = list(chain.from_iterable(scales_by_item))
            self.scales = np.fromiter(chain.from_iterable(map(dict.values, scales_by_item)), float)
            self.counts = list(map(len, scales_by_item))

    @cached_property
    def item_indexes(self) -> IntArray:
        """For each entry of `names`, the index of its item."""
        return np.arange(len(self.counts)).repeat(to_int_array(self.counts))

    @cached_property
    def offsets(self) -> list[int]:
        """For each item, the index of its first entry in `names`, followed by the length of `names`."""
        return list(accumulate(self.counts, initial=0))

    @cached_property
    def codes(self) -> IntArray:
        """For each entry of `names`, the index of the first entry with the same name."""
        return to_int_array(map(dict[str, int]().setdefault, self.names, count()))

    def find_items(self, names: Collection[str]) -> Iterable[int]:
        """Return the indexes of the items that have one of the NFC `names`. An index may be repeated."""
        return compress(self.item_indexes.tolist(), map(set(names).__contains__, self.names)) if names else ()


def get_normalized_scales(features: Features) -> dict[str, float]:
    """Return the scale of each feature by its NFC name. Of several forms of one name, the highest scale is kept."""
    scales: dict[str, float] = {}
    for name, scale in get_feature_scales(features).items():
        normalized_name = normalize_name(name)
        scales[normalized_name] = max(scale, scales.get(normalized_name, 0.0))
    return scales
