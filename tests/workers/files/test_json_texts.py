"""`split_json_messages`: message boundaries, line numbers, streaming, and recovery from syntax errors."""

import json
import random
from contextlib import suppress
from itertools import pairwise

import pytest

from pathrank.files.json_texts import split_json_messages

FORGET = {"agent_id": "bob", "type": "forget"}
FORGET_JSON = json.dumps(FORGET)
MESSAGES = [{"agent_id": name, "cause": FORGET, "history": [FORGET, FORGET], "n": 1} for name in ("a", "b", "c", "d")]


def parse_valid_messages(text):
    """Return the objects that `text` is split into, without the texts that are not JSON objects."""
    messages = []
    for _, message_text, _ in split_json_messages(text.splitlines(keepends=True)):
        with suppress(ValueError):
            messages.append(json.loads(message_text))
    return [message for message in messages if isinstance(message, dict)]


def format_message(message, indent):
    """Return `message` as JSON in which each nested object is one line, or as one line if `indent` is None."""
    if indent is None:
        return json.dumps(message)
    template = json.dumps(message | {"cause": "?", "history": ["?", "?"]}, indent=indent)
    return template.replace('"?"', FORGET_JSON)


def join_messages(texts, is_array):
    return "[\n" + ",\n".join(texts) + "\n]\n" if is_array else "\n".join(texts) + "\n"


@pytest.mark.parametrize("is_array", [False, True])
@pytest.mark.parametrize("indent", [None, 0, 2])
def test_line_that_starts_a_nested_object_does_not_split_the_message(indent, is_array):
    texts = [format_message(message, indent) for message in MESSAGES]
    results = list(split_json_messages(join_messages(texts, is_array).splitlines(keepends=True)))
    assert [json.loads(text) for _, text, _ in results] == MESSAGES
    line_count = texts[0].count("\n") + 1
    assert [line_number for line_number, _, _ in results] == [1 + is_array + index * line_count for index in range(4)]


def test_first_line_that_ends_with_a_nested_object_does_not_end_the_message():
    text = f'{{"agent_id": "a", "x": {{}}\n, "cause":\n{FORGET_JSON}\n}}\n'
    assert parse_valid_messages(text) == [json.loads(text)]


@pytest.mark.parametrize("is_array", [False, True])
@pytest.mark.parametrize("indent", [None, 0, 2])
@pytest.mark.parametrize(
    ("valid_text", "malformed_text"),
    [('"b"', "b"), ('"b",', '"b"'), ('"n": 1', '"n": 1,'), ('"history": [', '"history": '), ("},", "}"), ("]", "")],
)
def test_malformed_message_is_skipped_with_its_nested_objects(valid_text, malformed_text, indent, is_array):
    texts = [format_message(message, indent) for message in MESSAGES]
    texts[1] = texts[1].replace(valid_text, malformed_text)
    assert parse_valid_messages(join_messages(texts, is_array)) == [MESSAGES[0], *MESSAGES[2:]]


@pytest.mark.parametrize("is_array", [False, True])
@pytest.mark.parametrize("indent", [None, 2])
def test_truncated_message_does_not_affect_other_messages(indent, is_array):
    texts = [format_message(message, indent) for message in MESSAGES]
    for length in range(1, len(texts[1])):
        text = join_messages([texts[0], texts[1][:length], *texts[2:]], is_array)
        assert parse_valid_messages(text) == [MESSAGES[0], *MESSAGES[2:]], text


@pytest.mark.parametrize("is_array", [False, True])
@pytest.mark.parametrize("indent", [None, 2])
def test_deleting_any_character_never_yields_a_nested_object(indent, is_array):
    texts = [format_message(message, indent) for message in MESSAGES]
    for index in range(len(texts[1])):
        text = join_messages([texts[0], texts[1][:index] + texts[1][index + 1 :], *texts[2:]], is_array)
        messages = parse_valid_messages(text)
        assert FORGET not in messages, text
        assert [messages[0], *messages[-2:]] == [MESSAGES[0], *MESSAGES[2:]], text


@pytest.mark.parametrize("indent", [None, 0, 2])
def test_message_is_yielded_before_the_next_line_is_read(indent):
    def generate_lines():
        yield from (json.dumps(MESSAGES[0] | {"text": "{"}, indent=indent) + "\n").splitlines(keepends=True)
        pytest.fail("a pipe would block here")

    _, text, _ = next(split_json_messages(generate_lines()))
    assert json.loads(text)["text"] == "{"


def test_long_line_can_be_split_into_chunks_at_any_offset():
    messages = [{"agent_id": 'a } \\" {  b😀', "nested": [{"x": "  "}, {}, -1.5e-7, False]}] * 5
    text = json.dumps(messages)
    rng = random.Random(1)
    for _ in range(200):
        offsets = [0, *sorted(rng.sample(range(1, len(text)), 30)), len(text)]
        chunks = [text[start:end] for start, end in pairwise(offsets)]
        assert [json.loads(message_text) for _, message_text, _ in split_json_messages(chunks)] == messages
