"""Computes the node signals of a turn. The path model and LightGBM both receive them, and none uses a label."""

import re

import numpy as np

from benchmarks.locomo.conversations import Turn
from pathrank_schemas.inbound import Request

_FIRST_PERSON_PATTERN = re.compile(r"\b(?:i|me|my|we|our)\b", re.IGNORECASE)


class TurnSignals:
    """Adds signals to the requests of one conversation, whose `turns` are in session order."""

    def __init__(self, turns: list[Turn]) -> None:
        self._turns = turns
        self._turn_indexes = {turn.id: index for index, turn in enumerate(turns)}
        session_numbers = np.array([turn.session_number for turn in turns])
        self._indexes_in_session = np.arange(len(turns)) - session_numbers.searchsorted(session_numbers)

    def annotate_request(self, request: Request, similarities: np.ndarray, bm25_scores: np.ndarray) -> None:
        """Set `signals` on each turn node of `request`. Both arrays score the question against every turn."""
        # A neighboring turn in another session counts as similarity 0.
        has_predecessor = self._indexes_in_session > 0
        previous_similarities = np.roll(similarities, 1) * has_predecessor
        next_similarities = np.roll(similarities * has_predecessor, -1)
        for node in request.nodes:
            index = self._turn_indexes.get(node.id)
            if index is None:
                continue
            turn = self._turns[index]
            # The model orders equally frequent signals by name, so renaming one changes the trained model.
            signals = {
                "bm25": bm25_scores[index],
                "similarity_before": previous_similarities[index],
                "similarity_after": next_similarities[index],
                "speaker_named": turn.speaker in request.roots,
                "date_named": _score_date_match(turn, request.query),
                "asks": turn.text.count("?"),
                "words": len(turn.text.split()),
                "first_person": len(_FIRST_PERSON_PATTERN.findall(turn.text)),
                "position": self._indexes_in_session[index],
            }
            node.signals = {name: round(float(value), 3) for name, value in signals.items()}


def _score_date_match(turn: Turn, question_text: str) -> int:
    """Return 2 if `question_text` contains the turn's month and day, 1 if only its month, and otherwise 0."""
    tokens = re.findall(r"[A-Za-z]+|[0-9]+", question_text)
    date = turn.original_date
    if date is None or date.strftime("%B") not in tokens:
        return 0
    return 2 if str(date.day) in tokens else 1
