"""`request_from_cypher`, on the results of Ladybug and of a Neo4j server."""

import json
import subprocess
import sys
from datetime import UTC, datetime

import psutil
import pytest

import pathrank
from pathrank import InvalidMessage, PathSamplingWarning, UnknownFieldWarning, request_from_cypher
from pathrank_schemas.timestamps import parse_time
from tests.support.graph_databases import open_ladybug, open_neo4j

pytestmark = pytest.mark.filterwarnings("error::pathrank.UnknownFieldWarning")

SCHEMA = """
    CREATE NODE TABLE Person(id STRING PRIMARY KEY, email STRING, text STRING);
    CREATE NODE TABLE Film(id STRING PRIMARY KEY, plot STRING, genre STRING, released DATE, popularity DOUBLE);
    CREATE NODE TABLE Tag(code INT64 PRIMARY KEY);
    CREATE REL TABLE RATED(FROM Person TO Film, stars INT64, sentiment DOUBLE, source STRING);
    CREATE REL TABLE KNOWS(FROM Person TO Person, confidence DOUBLE);
    CREATE REL TABLE TAGGED(FROM Film TO Tag, weight DOUBLE);
"""
DATA = """
    CREATE (ada:Person {id: 'ada', email: 'a@x', text: 'Ada'}), (bob:Person {id: 'bob', email: 'b@x'}),
        (eve:Person {id: 'eve', email: 'e@x'}), (amelie:Person {id: 'amelie', email: 'm@x'}),
        (heat:Film {id: 'heat', plot: 'A heist', genre: 'crime', released: date('1995-12-15'), popularity: 7.5}),
        (up:Film {id: 'up'}), (namesake:Film {id: 'amelie'}), (tag:Tag {code: 7}),
        (ada)-[:RATED {stars: 2, sentiment: -3.0, source: 'import'}]->(heat),
        (ada)-[:RATED {stars: 8, sentiment: 1.0}]->(heat),
        (bob)-[:RATED {stars: 4, sentiment: -1.0}]->(heat), (bob)-[:RATED]->(up),
        (amelie)-[:RATED]->(namesake), (up)-[:TAGGED {weight: 0.5}]->(tag),
        (eve)-[:KNOWS {confidence: 0.5}]->(eve), (eve)-[:KNOWS {confidence: 0.25}]->(bob)
"""
ADA_RATINGS = "MATCH p = (:Person {id: 'ada'})-[:RATED]->(:Film) RETURN p"
HEAT_RATINGS = "MATCH p = (:Film {id: 'heat'})<-[r:RATED]-(:Person)"
BOB_RATINGS = "MATCH p = (:Person {id: 'bob'})-[:RATED]->(:Film) RETURN p"


@pytest.fixture(scope="module")
def ladybug_graph():
    with open_ladybug() as graph:
        graph.load(schema=SCHEMA, data=DATA)
        yield graph


@pytest.fixture(scope="module")
def neo4j_graph(tmp_path_factory):
    with open_neo4j(tmp_path_factory.mktemp("neo4j")) as graph:
        graph.load(schema=SCHEMA, data=DATA)
        yield graph


@pytest.fixture(params=["ladybug_graph", pytest.param("neo4j_graph", marks=pytest.mark.apache_kafka)])
def graph(request):
    return request.getfixturevalue(request.param)


def build_request(graph, cypher, **arguments):
    request = request_from_cypher("ada", graph.query(cypher), **arguments)
    assert json.loads(json.dumps(request, allow_nan=False)) == request
    assert pathrank.rank(request).error is None
    return request


def get_nodes_by_id(request):
    return {node["id"]: node for node in request["nodes"]}


def get_paths(request):
    return sorted(result.path for result in pathrank.rank(request).related)


def test_reversed_hops_keep_the_direction_of_their_edges(graph):
    request = build_request(graph, "MATCH p = (:Film {id: 'up'})-[:RATED|KNOWS*1..2]-(b) WHERE b.id <> 'up' RETURN p")
    edges = {(edge["source"], edge["type"], edge["target"]) for edge in request["edges"]}
    assert edges == {("bob", "RATED", "up"), ("bob", "RATED", "heat"), ("eve", "KNOWS", "bob")}
    assert get_paths(request) == [["up", "bob"], ["up", "bob", "eve"], ["up", "bob", "heat"]]


def test_undirected_hop_within_one_label_keeps_its_direction(graph):
    request = build_request(graph, "MATCH p = (:Person {id: 'bob'})-[:KNOWS]-(:Person) RETURN p")
    assert request["edges"] == [{"source": "eve", "target": "bob", "type": "KNOWS", "confidence": 0.25}]
    assert get_paths(request) == [["bob", "eve"]]


def test_parallel_edges_keep_their_own_properties(graph):
    request = build_request(graph, ADA_RATINGS, edge_fields={"strength": "stars", "signals": ["sentiment", "absent"]})
    assert sorted(request["paths"]) == [[0], [1]]
    edges = sorted(request["edges"], key=lambda edge: edge["strength"])
    common_fields = {"source": "ada", "target": "heat", "type": "RATED"}
    assert edges == [
        common_fields | {"strength": 0.25, "signals": {"sentiment": -3}},
        common_fields | {"strength": 1, "signals": {"sentiment": 1}},
    ]
    assert "direction" not in request


def test_self_loop_is_a_hop(graph):
    request = build_request(graph, "MATCH p = (:Person {id: 'eve'})-[:KNOWS*2..2]->(:Person {id: 'bob'}) RETURN p")
    assert get_paths(request) == [["eve", "eve", "bob"]]


def test_zero_length_path_is_a_root(graph):
    request = build_request(graph, "MATCH p = (:Person {id: 'ada'})-[:RATED*0..1]->() RETURN p")
    ranking = pathrank.rank(request)
    assert [result.id for result in (*ranking.primaries, *ranking.related)] == ["ada", "heat"]


def test_zero_length_segment_adds_no_hop(graph):
    cypher = "MATCH p = (:Person {id: 'ada'})-[:RATED]->(:Film)-[:TAGGED*0..1]->() RETURN p"
    assert get_paths(build_request(graph, cypher)) == [["ada", "heat"]]


@pytest.mark.parametrize(
    ("edge_fields", "expected_weights"),
    [
        ({"confidence": "stars"}, [0.25, 0.5, 1]),
        ({"strength": "sentiment"}, [0.1, 0.55, 1]),
        ({"association_weight": "sentiment"}, [-1, -1 / 3, 1 / 3]),
        ({"strength": lambda edge: edge["stars"] / 10}, [0.2, 0.4, 0.8]),
    ],
)
def test_weights_are_mapped_into_range_in_order(graph, edge_fields, expected_weights):
    (field,) = edge_fields
    request = build_request(graph, f"{HEAT_RATINGS} RETURN p", edge_fields=edge_fields)
    assert sorted(edge[field] for edge in request["edges"]) == pytest.approx(expected_weights)


def test_properties_are_mapped_and_nulls_are_omitted(graph):
    node_fields = {"text": "plot", "features": "genre", "published_at": "released", "signals": ["popularity"]}
    nodes = get_nodes_by_id(build_request(graph, BOB_RATINGS, node_fields=node_fields))
    assert nodes["up"] == {"id": "up", "type": "Film"}
    assert nodes["heat"] == {
        "id": "heat",
        "type": "Film",
        "text": "A heist",
        "features": ["crime"],
        "published_at": "1995-12-15T00:00:00+00:00",
        "signals": {"popularity": 7.5},
    }


def test_property_with_the_name_of_a_field_is_copied_unless_disabled(graph):
    assert get_nodes_by_id(build_request(graph, ADA_RATINGS))["ada"]["text"] == "Ada"
    assert "text" not in get_nodes_by_id(build_request(graph, ADA_RATINGS, node_fields={"text": None}))["ada"]


def test_similarity_comes_from_a_column_or_from_nodes(graph):
    cypher = f"{HEAT_RATINGS} RETURN r.stars / 10.0 AS similarity, p ORDER BY similarity DESC"
    nodes = get_nodes_by_id(build_request(graph, cypher, nodes=[{"id": "bob", "similarity": 0.9}]))
    assert {node_id: node.get("similarity") for node_id, node in nodes.items()} == {
        "heat": None,
        "ada": 0.8,
        "bob": 0.9,
    }


def test_equal_keys_under_different_labels_need_qualified_ids(graph):
    cypher = "MATCH p = (:Person {id: 'amelie'})-[:RATED]->(:Film) RETURN p"
    with pytest.raises(InvalidMessage, match="'Person' and 'Film', have the id 'amelie': pass qualify_ids=True"):
        build_request(graph, cypher)
    assert get_paths(build_request(graph, cypher, qualify_ids=True)) == [["Person:amelie", "Film:amelie"]]


def test_each_label_can_have_its_own_id_property(graph):
    cypher = "MATCH p = (:Person)-[:RATED]->(:Film)-[:TAGGED]->(:Tag) RETURN p"
    id_property = {"Person": "email", "Film": "id", "Tag": "code"}
    with pytest.warns(UnknownFieldWarning, match=r"edges\[\].weight.*did you mean strength"):
        assert get_paths(build_request(graph, cypher, id_property=id_property)) == [["b@x", "up", "7"]]
    with pytest.raises(InvalidMessage, match=r"^id_property: .* 'Tag' has no 'id', only \['code'\].* not stable"):
        build_request(graph, cypher)
    with pytest.raises(InvalidMessage, match=r"^id_property: has no entry for the label 'Film'"):
        build_request(graph, cypher, id_property={"Person": "email"})


def test_null_duplicate_and_collected_paths(graph):
    assert (
        build_request(graph, "MATCH (a:Tag) OPTIONAL MATCH p = (a)<-[:TAGGED]-(:Film {id: 'x'}) RETURN p")["paths"]
        == []
    )
    assert len(build_request(graph, f"{HEAT_RATINGS} UNWIND [1, 2] AS copy RETURN p, copy")["paths"]) == 3
    assert len(build_request(graph, f"{HEAT_RATINGS} RETURN collect(p)")["paths"]) == 3


def test_paths_are_sampled_and_controls_pass_through(graph):
    cypher = "MATCH p = (:Person {id: 'bob'})-[:RATED|KNOWS]-() RETURN p"
    with pytest.warns(PathSamplingWarning, match="2 of 3 paths, with 2 of 2"):
        request = build_request(graph, cypher, max_paths=2, nodes=[{"id": "up", "similarity": 1}], diversity=0.5)
    assert get_paths(request) == [["bob", "eve"], ["bob", "up"]]
    assert request["diversity"] == 0.5


@pytest.mark.parametrize(
    ("cypher", "arguments", "expected_message"),
    [
        ("MATCH (a:Person) RETURN a", {}, r"^paths\[0\]: .* contains no path"),
        (ADA_RATINGS, {"edge_fields": {"stars": "strength"}}, r"^edge_fields: 'stars' is not one of type, confidence"),
        (ADA_RATINGS, {"edge_fields": {"strength": "source"}}, r"^edges\[\].strength: 'import' is not a number"),
        (ADA_RATINGS, {"edge_fields": {"signals": "stars"}}, r"^edges\[\].signals: . is not a map"),
        (ADA_RATINGS, {"edge_fields": {"strength": ["stars"]}}, r"^edges\[\].strength: .* is not a number"),
    ],
)
def test_errors_name_their_cause(graph, cypher, arguments, expected_message):
    with pytest.raises(InvalidMessage, match=expected_message):
        build_request(graph, cypher, **arguments)


def test_ladybug_result_forms_give_one_request(ladybug_graph):
    expected_request = build_request(ladybug_graph, BOB_RATINGS)
    rows = ladybug_graph.query(BOB_RATINGS).get_all()
    for paths in (rows, [row[0] for row in rows], ladybug_graph.query(BOB_RATINGS).rows_as_dict()):
        assert request_from_cypher("ada", paths) == expected_request
    assert request_from_cypher("ada", rows[0][0])["paths"] == [[0]]
    with pytest.raises(InvalidMessage, match="recursive relationship"):
        build_request(ladybug_graph, "MATCH (:Person)-[r:RATED*1..1]->(:Film) RETURN r")


def test_ladybug_timestamps_and_decimals_are_converted():
    with open_ladybug() as graph:
        graph.load(
            schema="""CREATE NODE TABLE A(
                id UUID PRIMARY KEY, naive TIMESTAMP, zoned TIMESTAMP_TZ, mentions DECIMAL(4, 1))""",
            data="""CREATE (:A {id: uuid('a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11'), mentions: 2.5,
                naive: timestamp('2026-01-02 03:00:00'), zoned: cast('2026-01-02 05:00:00+02' AS TIMESTAMP_TZ)})""",
        )
        for name in ("naive", "zoned"):
            (node,) = build_request(graph, "MATCH p = (a:A) RETURN p", node_fields={"published_at": name})["nodes"]
            assert node == {
                "id": "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11",
                "type": "A",
                "published_at": "2026-01-02T03:00:00+00:00",
                "mentions": 2.5,
            }


@pytest.mark.apache_kafka
def test_neo4j_result_forms_give_one_request(neo4j_graph):
    expected_request = build_request(neo4j_graph, BOB_RATINGS)
    records = neo4j_graph.query(BOB_RATINGS).records
    with neo4j_graph.driver.session() as session:
        for paths in (records, [record["p"] for record in records], session.run(BOB_RATINGS)):
            assert request_from_cypher("ada", paths) == expected_request
    assert (
        request_from_cypher("ada", records[0]["p"])["paths"] == request_from_cypher("ada", records[0])["paths"] == [[0]]
    )
    with pytest.raises(InvalidMessage, match=r"contains no path.*data\(\)"):
        request_from_cypher("ada", [record.data() for record in records])


@pytest.mark.apache_kafka
def test_neo4j_temporal_types_and_multiple_labels(neo4j_graph):
    result = neo4j_graph.query(
        """CREATE p = (:Note:Chunk {id: 1, zoned: datetime('2026-01-02T04:00:00.000000001[Europe/Berlin]'),
            naive: localdatetime('2026-01-02T03:00'), period: duration('P1D'), mentions: 0.0 / 0.0}) RETURN p"""
    )
    for name in ("zoned", "naive"):
        (node,) = request_from_cypher("ada", result, node_fields={"published_at": name})["nodes"]
        assert parse_time(node["published_at"]) == datetime(2026, 1, 2, 3, tzinfo=UTC).timestamp()
    with pytest.raises(InvalidMessage, match=r"^nodes\[\].published_at: .* is not a date"):
        request_from_cypher("ada", result, node_fields={"published_at": "period"})
    request = request_from_cypher("ada", result, qualify_ids=True, result_types=["Note"])
    assert request["nodes"] == [{"id": "Chunk:1", "type": "Note"}]


@pytest.mark.apache_kafka
def test_neo4j_server_uses_only_the_loopback_interface(neo4j_graph):
    sockets = psutil.Process(neo4j_graph.server.process.pid).net_connections()
    assert {address.ip for socket in sockets for address in (socket.laddr, socket.raddr) if address} == {"127.0.0.1"}
    records = neo4j_graph.query(
        "SHOW SETTINGS YIELD name, value WHERE name =~ '.*(usage_report|fleet).*enabled'"
    ).records
    assert {record["value"] for record in records} == {"false"}


def test_public_names_import_no_optional_library():
    program = "import sys; from pathrank import *; print({'ladybug', 'langchain_core', 'neo4j'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"
