"""Finds the nodes that gravity lowers: those that are similar to the query, but whose text shares no word with it.

The language is unknown, so words are compared by approximate stems. Wherever the comparison is inconclusive, gravity
does not apply, which leaves the order to similarity.
"""

import math
from collections.abc import Collection

from pathrank_models.scoring.words import STOP_WORDS, filter_content_words, fold_text, has_spaced_script

# Stop words that identify a query as English, because other languages do not use them.
_ENGLISH_MARKERS = frozenset(
    "about and did does from how that the this what when where which who why with".split()  # noqa: SIM905
)
# A stem is this leading fraction of a word, with a minimum length.
_STEM_FRACTION = 0.6
_MIN_STEM_LENGTH = 4
# A shorter string occurs within unrelated words by chance, so it counts only at the start of a word.
_MIN_INFIX_LENGTH = 5
_TRIGRAM_LENGTH = 3
# Nearly all stop words of the languages in Latin script are shorter than this.
_MIN_KEYWORD_LENGTH = 5
# Bounds the cost for each text. Nearly every text shares a word with so long a query.
_MAX_QUERY_LETTERS = 1000


class _WordMatcher:
    """Tests whether a text contains one of several words, or an inflection or a compound of one."""

    def __init__(self, words: Collection[str]) -> None:
        # These match a token. A prefix of a word may be its base form, and a suffix the head of a compound.
        self._tokens = set(words)
        # These match anywhere in the folded text. A leading space matches the start of a word.
        self._substrings: set[str] = set()
        for word in words:
            self._tokens.update(word[:length] for length in range(_TRIGRAM_LENGTH, len(word)))
            self._tokens.update(word[-length:] for length in range(_MIN_INFIX_LENGTH, len(word)))
            stem = word[: max(math.ceil(_STEM_FRACTION * len(word)), _MIN_STEM_LENGTH)]
            if not word.isascii():
                # Other scripts also attach articles and prepositions before a stem, or change its interior.
                starts = range(max(len(word) - _TRIGRAM_LENGTH, 0) + 1)
                self._substrings.update(word[start : start + _TRIGRAM_LENGTH] for start in starts)
            elif len(stem) >= _TRIGRAM_LENGTH:
                self._substrings.add(stem if len(stem) >= _MIN_INFIX_LENGTH else " " + stem)
        self._tokens -= STOP_WORDS

    def matches_text(self, folded_text: str, tokens: list[str]) -> bool:
        if not self._tokens.isdisjoint(tokens):
            return True
        return any(map((" " + folded_text).__contains__, self._substrings))


class GravityDetector:
    """Compares the texts of one request's nodes with its `query`."""

    def __init__(self, query: str) -> None:
        tokens = fold_text(query).split() if has_spaced_script(query) else []
        words = set(filter_content_words(tokens))
        self._query_words = words if sum(map(len, words)) <= _MAX_QUERY_LETTERS else set()
        self._is_english = not _ENGLISH_MARKERS.isdisjoint(tokens)
        self._matcher = _WordMatcher(self._query_words)
        # A script is represented by whether its words are ASCII after folding.
        self._query_scripts = set(map(str.isascii, self._query_words))
        self._matched_texts: list[str] = []
        self._unrelated_nodes: list[int] = []

    def add_text(self, node: int, folded_text: str, tokens: list[str], *, is_similar: bool) -> None:
        """Record the text of `node`. `is_similar` is whether its similarity is high enough for gravity to apply."""
        if self._matcher.matches_text(folded_text, tokens):
            self._matched_texts.append(folded_text)
        elif is_similar and has_spaced_script(folded_text):
            # A text without a word in the script of the query may be a translation.
            for word in filter_content_words(tokens):
                if word.isascii() in self._query_scripts:
                    self._unrelated_nodes.append(node)
                    break

    def get_unrelated_nodes(self) -> list[int]:
        """Return the similar nodes whose text has no word of the query, or none if the comparison is inconclusive."""
        if self._unrelated_nodes and not self._is_english and not self._are_matches_conclusive():
            return []
        return self._unrelated_nodes

    def _are_matches_conclusive(self) -> bool:
        """Return whether each matched text has a query word that is unlikely to be a stop word of its language.

        If not, gravity would spare a text that shares only an article with the query, and could lower a relevant text
        whose inflected word the stem comparison misses.
        The keywords are the query's longest word, and its other long words in Latin script. In other scripts, where
        trigrams match by chance, a keyword must occur unchanged.
        """
        max_length = max(map(len, self._query_words))
        keywords = {
            word
            for word in self._query_words
            if len(word) == max_length or (word.isascii() and len(word) >= _MIN_KEYWORD_LENGTH)
        }
        matcher = _WordMatcher([word for word in keywords if word.isascii()])
        return all(
            not keywords.isdisjoint(tokens := text.split()) or matcher.matches_text(text, tokens)
            for text in self._matched_texts
        )
