"""Id normalization and validation of requests."""

import pytest

from pathrank_schemas.errors import InvalidMessage
from tests.support.ranking import rank_static


def test_integer_ids_equal_string_ids_and_ties_sort_by_id():
    edges = [{"source": "1", "target": target} for target in (9, "10", "b", "B")]
    ranking = rank_static({"roots": [1], "edges": edges})
    assert [result.id for result in ranking.related] == ["10", "9", "B", "b"]


@pytest.mark.parametrize(
    ("request_fields", "error_pattern"),
    [
        ({"edges": [{"source": "a", "target": "b"}]}, "roots: a request with edges needs roots"),
        ({"edges": [{"source": "a", "target": "b"}], "paths": [[0], [1]]}, r"paths\[1\]: there is no edge 1"),
        ({"edges": [{"source": "a"}]}, r"edges\[0\].target: is required"),
        ({"edges": [{"source": "a", "target": "b", "confidence": 2}]}, r"edges\[0\].confidence: must be in"),
        ({"nodes": [{"id": "b"}, {"id": "a", "published_at": "03/04/2027"}]}, r"nodes\[1\].published_at: '03/04"),
        ({"nodes": [{"id": "a", "published_at": 20270103}]}, r"nodes\[0\].published_at: 20270103 is ambiguous"),
        ({"edges": [{"source": 1, "target": 2, "created_at": 202701031200}]}, r"edges\[0\].created_at: .* ambiguous"),
        ({"nodes": [{"id": "x" * 2000}]}, "limits.id_length"),
        ({"nodes": [{"id": "x", "features": [str(index) for index in range(300)]}]}, "limits.features"),
        ({"nodes": [{"id": index} for index in range(50_001)]}, "limits.nodes"),
        ({"edges": [{"source": 1, "target": 2}] * 50_001}, "limits.edges"),
        ({"timestamp": "2099-01-01"}, "timestamp: '2099-01-01' is more than the 280-day horizon ahead"),
        ({"walk": " - at `$" + "x" * 100_000}, r"^walk: invalid enum value .{,200}$"),
        ({"query": "x" * 5_000_000}, "limits.message_bytes"),
    ],
)
def test_invalid_request_is_rejected_with_field_name(request_fields, error_pattern):
    with pytest.raises(InvalidMessage, match=error_pattern):
        rank_static(request_fields)
