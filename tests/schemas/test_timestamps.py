"""`parse_time`: the accepted formats, and the errors for ambiguous ones."""

import pytest

from pathrank_schemas.errors import InvalidMessage
from pathrank_schemas.timestamps import parse_time

# 2027-01-03T12:00:00Z
NOON = 1_798_977_600


@pytest.mark.parametrize(
    "value",
    [
        *(NOON, NOON * 1000, str(NOON), "2027-01-03T12:00:00Z", "2027-01-03t12:00:00z", "2027-01-03 12:00:00 UTC"),
        *("2027-01-03T13:00+01:00[Europe/Berlin]", "2027-01-03T13:00[Europe/Berlin]", "2027-01-03T12:00Z[UTC]"),
        *("2027-01-03T13:00:00.000000000+01:00[Europe/Berlin][u-ca=iso8601]", "2027-01-03 13:00:00 +0100"),
        *("2027-01-03 12:00:00 +0000 UTC", "2027-01-03 15:00:00 +0300 +03", "2027-01-03 13:00:00 +0100 CET m=+0.01"),
        *("Sun, 03 Jan 2027 12:00:00 GMT", "3 Jan 27 07:00 EST", "Sun, 3 Jan 2027 13:00:00 +0100 (CET)"),
        "Sun, 03 Jan 2027 12:00:00 -0000",
    ],
)
def test_time_format_is_accepted(value):
    assert parse_time(value) == NOON


def test_go_time_keeps_its_fraction():
    assert parse_time("2027-01-03 12:00:00.5 +0000 UTC") == NOON + 0.5


@pytest.mark.parametrize(
    "value", [20270103, 20270103.0, "20270103", 19991231, 202701031200, 20270103120000, "03 Jan 2027 13:00 CET"]
)
def test_ambiguous_time_is_rejected(value):
    with pytest.raises(InvalidMessage, match=r"^published_at: .* is ambiguous"):
        parse_time(value, "published_at")


@pytest.mark.parametrize(
    "value",
    ["2027-01-03T13:00[Mars/Olympus]", "2027-01-03T13:00[Europe]", "32 Jan 2027 12:00 GMT", "3 Jan 2027 1:00 PM GMT"],
)
def test_invalid_time_is_rejected(value):
    with pytest.raises(InvalidMessage, match="is not a time"):
        parse_time(value)
