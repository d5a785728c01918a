"""Converts names to Unicode NFC, the form in which ids, features and relations are compared and stored."""

import unicodedata
from collections.abc import Iterable
from functools import partial

normalize_name = partial(unicodedata.normalize, "NFC")


def are_names_normalized(names: Iterable[str]) -> bool:
    """Return true only if all `names` are in NFC. It may be false for a name that starts with a combining mark."""
    # Every substring of an NFC string is in NFC, and one check is much faster than one for each name.
    return unicodedata.is_normalized("NFC", "".join(names))


def normalize_names(names: list[str]) -> list[str]:
    """Return `names` in NFC. The result may be `names` itself."""
    return names if are_names_normalized(names) else list(map(normalize_name, names))
