"""Prepares text for a comparison of words that ignores case and diacritics."""

import re
import unicodedata
from collections.abc import Iterable, Iterator

STOP_WORDS = frozenset(
    """about after again all also am an and any are as at be because been before being between both but by
    can could did do does doing during each for from had has have having he her here hers him his how if in
    into is it its just me more most my no nor not of off on once only or other our ours out over own same
    she should so some such than that the their theirs them then there these they this those through to too
    under until up us very was we were what when where which while who whom why will with would you your
    yours""".split()  # noqa: SIM905
)
# The marks that writers may omit: Latin, Greek and Cyrillic accents, Hebrew points, and Arabic vowels and tatweel.
_DIACRITIC_RANGES = r"\u0300-\u036f\u0591-\u05bd\u05c1\u05c2\u0640\u064b-\u065f\u0670"
_DIACRITIC_PATTERN = re.compile(f"[{_DIACRITIC_RANGES}]")
# Matches a non-ASCII character that separates words. The listed ranges are combining marks, which `\w` excludes:
# treating them as separators would split words of Indic and Semitic scripts.
_NON_ASCII_SEPARATOR_PATTERN = re.compile(rf"[^\x00-\x7f\w{_DIACRITIC_RANGES}\u0900-\u0963\u0966-\u0dff]")
# Matches the scripts that are written without spaces: Thai, Lao, Tibetan, Myanmar, Khmer, kana and Han.
_UNSPACED_SCRIPT_PATTERN = re.compile(
    "[\u0e00-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\uff66-\uff9f\U00020000-\U0003ffff]"
)
# A `bytes.translate` table for UTF-8 that lowercases ASCII letters and replaces ASCII separators with spaces.
# Translating and splitting is much faster than matching words with a regular expression.
_ASCII_FOLDING_TABLE = bytes(
    ord(character.lower() if character.isalnum() or character == "_" else " ") for character in map(chr, range(128))
) + bytes(range(128, 256))


def fold_text(text: str) -> str:
    """Return `text` case-folded, without diacritics, and with spaces in place of all other separators.

    Hangul syllables are decomposed into their letters.
    """
    if not text.isascii():
        text = _NON_ASCII_SEPARATOR_PATTERN.sub(" ", text)
        text = _DIACRITIC_PATTERN.sub("", unicodedata.normalize("NFKD", text.casefold()))
    return text.encode().translate(_ASCII_FOLDING_TABLE).decode()


def filter_content_words(tokens: Iterable[str]) -> Iterator[str]:
    """Yield the tokens that have at least two characters and are not English stop words."""
    return (token for token in tokens if len(token) > 1 and token not in STOP_WORDS)


def has_spaced_script(text: str) -> bool:
    """Return whether every script in `text` separates words with spaces, which tokenization relies on."""
    return text.isascii() or not _UNSPACED_SCRIPT_PATTERN.search(text)
