"""Hypothesis strategies for expansion requests over small graphs."""

from hypothesis import strategies as st

# These values and the decay weights are 0 or powers of two. Their products are exact, so ties do not depend on the
# order of multiplication.
EDGE_QUALITIES = st.sampled_from([None, 0.0, 0.125, 0.25, 0.5, 1.0])
DECAY_SETTINGS = {"default_weight": 0.5, "weights": {"weak": 0.125, "strong": 1.0}}

NODE_IDS = st.sampled_from(["a", "b", "c", "d", "e", "f", "é", "😀"])
EDGES = st.fixed_dictionaries(
    {
        "source": NODE_IDS,
        "target": NODE_IDS,
        "type": st.sampled_from(["uses", "weak", "strong"]),
        "confidence": EDGE_QUALITIES,
        "strength": EDGE_QUALITIES,
    }
)
NODES = st.fixed_dictionaries(
    {
        "id": NODE_IDS,
        "similarity": st.none() | st.floats(-0.5, 1.5),
        "constraint": st.booleans(),
        "features": st.lists(st.sampled_from("xyz"), max_size=2),
    }
)
EXPANSION_REQUESTS = st.fixed_dictionaries(
    {
        "roots": st.lists(NODE_IDS, min_size=1, max_size=3),
        "edges": st.lists(EDGES, min_size=4, max_size=24),
        "nodes": st.lists(NODES, max_size=8, unique_by=lambda node: node["id"]),
        "direction": st.sampled_from(["out", "in", "both"]),
        "max_hops": st.integers(1, 5),
    }
)


def list_arcs(request):
    """Return `(source, target, edge)` for each direction in which the request allows an edge to be followed."""
    forward_arcs = [(edge["source"], edge["target"], edge) for edge in request["edges"]]
    backward_arcs = [(target, source, edge) for source, target, edge in forward_arcs]
    return {"out": forward_arcs, "in": backward_arcs, "both": forward_arcs + backward_arcs}[request["direction"]]
