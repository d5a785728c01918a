"""Parses LoCoMo's published JSON format."""

import json
import re
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

MULTI_HOP_CATEGORY = 1
# Each conversation is shifted to end at this epoch time, so that the requests of all conversations have one date.
CONVERSATION_END_TIMESTAMP = 1_700_000_000.0
# Category 5 is adversarial: the conversation holds no evidence for its questions.
_SCORED_CATEGORIES = (1, 2, 3, 4)
_SESSION_KEY_PATTERN = re.compile(r"session_(\d+)")
# Also matches ids that are concatenated, zero-padded or malformed, such as "D8:6; D9:17", "D30:05" and "D:11:26".
_TURN_ID_PATTERN = re.compile(r"D:?(\d+):(\d+)")


@dataclass(frozen=True)
class Turn:
    """One message of a conversation. Both time fields are None if its session has no valid date."""

    id: str
    speaker: str
    text: str
    session_number: int
    # The session's epoch time, after the shift to CONVERSATION_END_TIMESTAMP.
    timestamp: float | None
    # The session's date as the data set gives it.
    original_date: datetime | None


@dataclass(frozen=True)
class Question:
    text: str
    category: int
    evidence_turn_ids: frozenset[str]


@dataclass(frozen=True)
class Conversation:
    name: str
    turns: list[Turn]
    questions: list[Question]


def read_conversations(path: Path) -> list[Conversation]:
    """Return the conversations in the file at `path`.

    A question without an evidence turn in its conversation cannot be scored, and is dropped. Raises SystemExit if
    the file is unreadable or malformed.
    """
    try:
        samples = json.loads(path.read_bytes())
        return [_parse_conversation(sample, index) for index, sample in enumerate(samples)]
    except OSError as error:
        raise SystemExit(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise SystemExit(f"{path} is not in the format of locomo10.json ({type(error).__name__}: {error})") from None


def _parse_conversation(sample: dict, sample_index: int) -> Conversation:
    turns = _parse_turns(sample["conversation"])
    turn_ids = {turn.id for turn in turns}
    questions = []
    for entry in sample["qa"]:
        category = int(entry["category"])
        evidence_turn_ids = frozenset(_find_turn_ids(str(entry.get("evidence")))) & turn_ids
        if category in _SCORED_CATEGORIES and evidence_turn_ids:
            questions.append(Question(entry["question"], category, evidence_turn_ids))
    return Conversation(str(sample.get("sample_id", sample_index)), turns, questions)


def _parse_turns(conversation_fields: dict) -> list[Turn]:
    """Return the turns of all non-empty sessions, in session order."""
    session_numbers = []
    for key, value in conversation_fields.items():
        if (match := _SESSION_KEY_PATTERN.fullmatch(key)) and value:
            session_numbers.append(int(match[1]))
    session_dates = {
        number: _parse_date(conversation_fields.get(f"session_{number}_date_time"))
        for number in sorted(session_numbers)
    }
    last_timestamp = max((date.timestamp() for date in session_dates.values() if date), default=0)
    shift_seconds = CONVERSATION_END_TIMESTAMP - last_timestamp

    turns = []
    for session_number, date in session_dates.items():
        for entry in conversation_fields[f"session_{session_number}"]:
            normalized_ids = _find_turn_ids(entry["dia_id"])
            turns.append(
                Turn(
                    id=normalized_ids[0] if normalized_ids else entry["dia_id"],
                    speaker=entry["speaker"],
                    text=" ".join(filter(None, (entry.get("text"), entry.get("blip_caption")))),
                    session_number=session_number,
                    timestamp=date.timestamp() + shift_seconds if date else None,
                    original_date=date,
                )
            )
    return turns


def _find_turn_ids(text: str) -> list[str]:
    """Return the turn ids in `text`, normalized to the form "D8:6"."""
    return [f"D{int(session)}:{int(turn)}" for session, turn in _TURN_ID_PATTERN.findall(text)]


def _parse_date(text: str | None) -> datetime | None:
    try:
        return datetime.strptime(text or "", "%I:%M %p on %d %B, %Y").replace(tzinfo=UTC)
    except ValueError:
        return None
