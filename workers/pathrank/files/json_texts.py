"""Splits a JSON stream into the text of each message. It accepts JSON Lines, arrays, and indented objects.

A JSON parser finds the end of each message. Text that it rejects is yielded too, so that the decoder reports the error,
and reading resumes after it.
"""

import json
import re
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing

import msgspec

from pathrank_schemas.errors import InvalidMessage

# The number of the line on which a message starts, its JSON text, and an error that was found before decoding.
type MessageText = tuple[int, str, InvalidMessage | None]

# Bounds the text that is buffered for one message.
_MAX_MESSAGE_CHARACTERS = 1 << 26
_READ_AHEAD_CHARACTERS = 4096
# How many lines are searched for the closing brace of a malformed message, after a line that may start the next one.
_MAX_LOOKAHEAD_LINES = 1000
# The parser reports a token that a chunk boundary divides, such as a Unicode escape, at most this far from its end.
_MAX_TOKEN_CHARACTERS = 12

_PARSER = json.JSONDecoder()
_SYNTAX_VALIDATOR = msgspec.json.Decoder(msgspec.Raw)
_STRING = r'"(?:[^"\\\n]++|\\.)*+"'
_STRING_OR_BRACE = re.compile(_STRING + "|([{}])")
_SCALAR_ELEMENT = re.compile(rf'(?:{_STRING}|[^"{{}}\[\],:\n]++)(?=[ \t]*+[,\]\n])')
_SEPARATORS = re.compile(r"[\s,\[\]\ufeff]*")
_INDENTATION = re.compile(r"[ \t]*")
_INDENTED_LINE_BREAK = re.compile(r"\n[ \t]+")


def split_json_messages(chunks: Iterable[str]) -> Iterator[MessageText]:
    """Yield the text of each message in `chunks`. A chunk is a line, or a part of a very long line.

    Raises OverflowError if a message is too large to buffer.
    """
    return _JsonStream(iter(chunks)).read_messages()


class _JsonStream:
    """A buffer over the chunks. A valid message is yielded before the next chunk is read, which may block on a pipe."""

    def __init__(self, chunks: Iterator[str]) -> None:
        self._chunks = chunks
        self._text = ""
        # The offset in `_text` of the first unread character, the number of its line, and that line's indentation.
        self._position = 0
        self._line_number = 1
        self._indentation = 0
        # The indentation of the line on which the latest message started. A line with more is part of a message.
        self._message_indentation = 0
        # The line of the opening bracket of the top-level array, or 0 outside an array.
        self._array_line_number = 0

    def read_messages(self) -> Iterator[MessageText]:
        """Yield every message, and then an error if the top-level array is not closed."""
        for chunk in self._chunks:
            is_line_start = not self._text or self._text[-1] == "\n"
            if is_line_start and chunk[0] == "{" and chunk.endswith(("}\n", "},\n")):
                text = chunk.rstrip(",\n")
                # A line with one opening brace has no nested object, so only the decoder needs to parse it.
                if text.rfind("{") == 0 or _is_valid_json(text):
                    yield self._line_number, text, None
                    self._line_number += 1
                    self._message_indentation = 0
                    continue
            self._text = chunk
            self._position = 0
            if is_line_start:
                self._indentation = _measure_indentation(chunk, 0)
            while self._skip_separators():
                line_number = self._line_number
                text = self._consume_text(self._find_message_end())
                # Indentation is removed because it would count against the size limit and be sent to Kafka.
                yield line_number, _INDENTED_LINE_BREAK.sub("\n", text).rstrip(), None
        if self._array_line_number:
            error = InvalidMessage("message", "this array is never closed: the file is truncated")
            yield self._array_line_number, "", error

    def _skip_separators(self) -> bool:
        """Skip whitespace, commas and the brackets of top-level arrays. Return whether any buffered text remains."""
        match = _SEPARATORS.match(self._text, self._position)
        assert match is not None, "the pattern matches the empty string"
        separators = match[0]
        if "[" in separators or "]" in separators:
            opening_index = separators.rfind("[")
            closing_index = separators.rfind("]")
            opening_line_number = self._line_number + separators.count("\n", 0, opening_index)
            self._array_line_number = opening_line_number if opening_index > closing_index else 0
        if separators:
            self._consume_text(match.end())
        return self._position < len(self._text)

    def _consume_text(self, end: int) -> str:
        """Return the unread text before the offset `end`, and advance to it."""
        text = self._text[self._position : end]
        if "\n" in text:
            self._line_number += text.count("\n")
            self._indentation = _measure_indentation(self._text, self._position + text.rfind("\n") + 1)
        self._position = end
        return text

    def _find_message_end(self) -> int:
        """Return the offset after the message, or the malformed text, that starts at the current position."""
        if self._text[self._position] == "{":
            self._message_indentation = self._indentation
            if end := self._parse_object():
                return end
        elif self._array_line_number and (element := _SCALAR_ELEMENT.match(self._text, self._position)):
            return element.end()
        with closing(self._read_lines()) as lines:
            size = _measure_malformed_text(lines, self._message_indentation)
        if size is None:
            # The text runs to the end of the input, so it may contain the array's closing bracket.
            self._array_line_number = 0
            return len(self._text)
        return self._position + size

    def _parse_object(self) -> int | None:
        """Return the offset after the object at the current position, or None if it is malformed or truncated."""
        # An indented object starts with a line that is only its brace. Reading ahead saves several failed attempts.
        if self._text[self._position + 1 : self._position + 3] == "\n":
            self._extend_buffer(min_size=_READ_AHEAD_CHARACTERS)
        while True:
            try:
                return _PARSER.raw_decode(self._text, self._position)[1]
            except json.JSONDecodeError as error:
                if not (_is_incomplete(error) and self._extend_buffer()):
                    return None
            except ValueError, RecursionError:
                return None

    def _extend_buffer(self, min_size: int = 0) -> bool:
        """Read chunks until the braces of the unread text balance or its size doubles, so that parsing is linear.

        Unbalanced text grows by at least `min_size`. Returns False at the end of the input or at the size limit.
        """
        unread_text = self._text[self._position :]
        if len(unread_text) > _MAX_MESSAGE_CHARACTERS:
            return False
        parts = [unread_text]
        depth = _count_open_braces(unread_text)
        remaining_size = max(len(unread_text), min_size)
        for chunk in self._chunks:
            parts.append(chunk)
            remaining_size -= len(chunk)
            if remaining_size < 0:
                break
            if "{" in chunk or "}" in chunk:
                depth += _count_open_braces(chunk)
                if depth <= 0:
                    break
        self._text = "".join(parts)
        self._position = 0
        return len(parts) > 1

    def _read_lines(self) -> Generator[str]:
        """Yield the unread lines without consuming them. Closing the generator adds the new chunks to the buffer."""
        self._text = self._text[self._position :]
        self._position = 0
        new_chunks = []
        try:
            start = 0
            while end := self._text.find("\n", start) + 1:
                yield self._text[start:end]
                start = end
            line = self._text[start:]
            size = len(self._text)
            for chunk in self._chunks:
                new_chunks.append(chunk)
                line += chunk
                size += len(chunk)
                if size > _MAX_MESSAGE_CHARACTERS:
                    reason = f"no message ends within {_MAX_MESSAGE_CHARACTERS:,} characters"
                    raise OverflowError(f"line {self._line_number}: {reason}")
                if line[-1] == "\n":
                    yield line
                    line = ""
            if line:
                yield line
        finally:
            self._text += "".join(new_chunks)


def _measure_malformed_text(lines: Iterable[str], message_indentation: int) -> int | None:
    """Return the length of the malformed text at the start of `lines`, or None if it runs to their end.

    The text includes the objects that are nested in it, so that none of them becomes a message. A malformed object ends
    with its closing brace or, if it is truncated, before the next object that has at most `message_indentation`.
    """
    is_object = False
    has_indented_line = False
    has_unindented_key = False
    next_object_offset = None
    lookahead_count = 0
    previous_line = ""
    depth = 0
    offset = 0
    for line in lines:
        content = line.strip()
        is_indented = offset > 0 and _measure_indentation(line, 0) > message_indentation
        has_indented_line |= is_indented
        if not offset:
            is_object = line[0] == "{"
        elif content and not is_indented:
            if not is_object and depth <= 0 and not previous_line.endswith((":", "[")):
                return offset
            has_unindented_key |= content[0] == '"'
            if content.lstrip("\ufeff[, ").startswith("{"):
                next_object_offset = next_object_offset or offset
                # Indentation, or the absence of a comma between two objects, shows that this one is not nested.
                if not has_unindented_key and (has_indented_line or previous_line.endswith("}")):
                    break
        lookahead_count += next_object_offset is not None
        if lookahead_count > _MAX_LOOKAHEAD_LINES:
            break
        # Each entry is a depth and the end of its brace. A missing opening brace makes the final depth negative.
        closing_braces = []
        for token in _STRING_OR_BRACE.finditer(line):
            depth += (token[1] == "{") - (token[1] == "}")
            if token[1] == "}" and depth <= 0:
                closing_braces.append((depth, offset + token.end()))
        if is_object and closing_braces and not is_indented:
            return min(closing_braces)[1]
        previous_line = content or previous_line
        offset += len(line)
    return next_object_offset


def _is_valid_json(text: str) -> bool:
    try:
        _SYNTAX_VALIDATOR.decode(text)
    except ValueError, RecursionError:
        return False
    return True


def _is_incomplete(error: json.JSONDecodeError) -> bool:
    """Return whether more text could resolve `error`. Only a chunk that ends inside a line can divide a token."""
    remaining_size = len(error.doc) - error.pos
    if error.doc.endswith("\n"):
        return remaining_size == 0
    return remaining_size <= _MAX_TOKEN_CHARACTERS or error.msg.startswith("Unterminated string")


def _count_open_braces(text: str) -> int:
    braces = _STRING_OR_BRACE.findall(text)
    return braces.count("{") - braces.count("}")


def _measure_indentation(text: str, line_start: int) -> int:
    match = _INDENTATION.match(text, line_start)
    assert match is not None, "the pattern matches the empty string"
    return match.end() - line_start
