"""Links passages through the entities that they mention.

The entities are the extracted ones and the titles. Extraction omits many mentions, so every entity is also searched
for in every passage.
"""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from benchmarks.musique.dataset import Passage
from benchmarks.musique.sparse import build_count_matrix, expand_rows
from benchmarks.musique.terms import TermIndex, split_words, strip_qualifier
from pathrank_models.scoring.words import STOP_WORDS

# The case-folded words of an entity's name.
Name = tuple[str, ...]

_SENTENCE_BOUNDARY_PATTERN = re.compile(r"(?<=[a-z0-9)]{2}[.?!]) (?=[A-Z])")


@dataclass(slots=True)
class _Mention:
    """All occurrences of one entity in one passage."""

    count: int = 0
    is_extracted: bool = False
    # Whether an occurrence is not part of a longer name.
    is_complete: bool = False
    is_title: bool = False
    is_in_title: bool = False
    sentence_terms: set[int] = field(default_factory=set)
    triple_terms: set[int] = field(default_factory=set)


def normalize_name(text: str) -> Name:
    words = split_words(text)
    return tuple(words[1:] if len(words) > 1 and words[0] == "the" else words)


def find_capitalized_words(text: str) -> set[str]:
    """Return the case-folded words that occur in `text` with a capital letter, or as a number."""
    return set(split_words(" ".join(word for word in re.findall(r"\w+", text) if not word.islower())))


class EntityIndex:
    """The entities of a corpus, and their mentions. A mention is a pair of a passage and an entity."""

    def __init__(self, passages: list[Passage], terms: TermIndex) -> None:
        texts = (text for passage in passages for text in (strip_qualifier(passage.title), *passage.entities))
        self.names = sorted(name for name in set(map(normalize_name, texts)) if not STOP_WORDS.issuperset(name))
        self.entity_indexes = {name: index for index, name in enumerate(self.names)}
        self._prefixes = {name[:length] for name in self.names for length in range(1, len(name) + 1)}

        # Arrays with one element per mention, sorted by passage.
        mentions_by_passage = [self._find_mentions(passage, terms) for passage in passages]
        mentions = [mention for by_entity in mentions_by_passage for mention in by_entity.values()]
        self.mention_entities = np.array([entity for by_entity in mentions_by_passage for entity in by_entity])
        self.mention_passages = np.arange(len(passages)).repeat(list(map(len, mentions_by_passage)))
        self.mention_counts = np.array([mention.count for mention in mentions])
        self.is_extracted = np.array([mention.is_extracted for mention in mentions])
        self.is_complete = np.array([mention.is_complete for mention in mentions])
        self.is_title = np.array([mention.is_title for mention in mentions])
        self.is_in_title = np.array([mention.is_in_title for mention in mentions])
        # The terms of the sentences and of the triples that contain the entity, with shape (mention, term).
        self.sentence_terms = build_count_matrix([mention.sentence_terms for mention in mentions], terms.term_count)
        self.triple_terms = build_count_matrix([mention.triple_terms for mention in mentions], terms.term_count)
        self.passage_offsets = self.mention_passages.searchsorted(np.arange(len(passages) + 1))
        self._mentions_by_entity = self.mention_entities.argsort(kind="stable")

        # Arrays with one element per entity.
        self.passage_counts = np.bincount(self.mention_entities)
        self._entity_offsets = np.concatenate(([0], self.passage_counts.cumsum()))
        # From 0 for an entity of every passage to 1 for an entity of one.
        self.rarity = 1 - np.log(self.passage_counts) / np.log(len(passages) + 1)
        self.extracted_share = np.bincount(self.mention_entities, self.is_extracted) / self.passage_counts
        self.is_numeric = np.array([any(word.isdigit() for word in name) for name in self.names])
        self.name_postings = terms.build_share_postings([" ".join(name) for name in self.names])

    def get_mentions(self, entities: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the mentions of `entities`: for each, the index of its entity in `entities`, and its own index."""
        owners, entries = expand_rows(self._entity_offsets, entities)
        return owners, self._mentions_by_entity[entries]

    def find_entities(self, text: str) -> Iterable[tuple[int, bool]]:
        """Yield each occurrence of an entity in `text`, and whether it is not part of a longer name."""
        words = split_words(text)
        covered_until = 0
        for start in range(len(words)):
            matches = []
            end = start + 1
            while end <= len(words) and (name := tuple(words[start:end])) in self._prefixes:
                if name in self.entity_indexes:
                    matches.append((self.entity_indexes[name], end))
                end += 1
            for entity, end in reversed(matches):
                yield entity, end > covered_until
                covered_until = max(covered_until, end)

    def _find_mentions(self, passage: Passage, terms: TermIndex) -> dict[int, _Mention]:
        mentions: dict[int, _Mention] = defaultdict(_Mention)
        for name in map(normalize_name, passage.entities):
            if name in self.entity_indexes:
                mentions[self.entity_indexes[name]].is_extracted = True

        capitalized_words = find_capitalized_words(passage.full_text)
        for sentence in _SENTENCE_BOUNDARY_PATTERN.split(passage.text):
            sentence_terms = terms.find_terms(sentence)
            for entity, is_complete in self.find_entities(sentence):
                name = self.names[entity]
                if entity in mentions or {name[0], name[-1]} <= capitalized_words:
                    mention = mentions[entity]
                    mention.count += 1
                    mention.is_complete |= is_complete
                    mention.sentence_terms |= sentence_terms

        title_name = normalize_name(strip_qualifier(passage.title))
        for entity, _ in self.find_entities(passage.title):
            mentions[entity].is_in_title = True
            mentions[entity].is_title = self.names[entity] == title_name

        for subject, predicate, object_ in passage.triples:
            for argument, other_argument in ((subject, object_), (object_, subject)):
                triple_terms = terms.find_terms(f"{predicate} {other_argument}")
                for entity, _ in self.find_entities(argument):
                    if entity in mentions:
                        mentions[entity].triple_terms |= triple_terms
        return mentions
