import msgspec
from hypothesis import given
from hypothesis import strategies as st

from pathrank.rollout.control_state import ControlState, build_published_record
from pathrank.rollout.spool import Spool
from pathrank_models.ssm.artifact import PRETRAINED_MODEL_DIRECTORY, ModelArtifact
from pathrank_schemas.control import build_record_key


@given(st.lists(st.tuples(st.sampled_from("abcd"), st.none() | st.binary(max_size=40)), max_size=40))
def test_spool_matches_a_dictionary_and_stays_bounded(operations):
    spool = Spool()
    expected = {}
    for key, value in operations:
        if value is None:
            spool.remove(key)
            expected.pop(key, None)
        else:
            spool.write(key, value)
            expected[key] = value
        assert {key: spool.read(key) for key in expected} == expected
        assert spool.get_file_size() <= 2 * sum(map(len, expected.values()))


def test_publish_and_withdraw_cycles_leave_an_empty_spool():
    record = build_published_record(ModelArtifact.read(PRETRAINED_MODEL_DIRECTORY), 0.0)
    state = ControlState()
    for _ in range(50):
        state.apply_record(build_record_key(record), msgspec.json.encode(record))
        assert state.load_artifact(record.version).card.version == record.version
        state.apply_record(build_record_key(record), None)
    assert state._spool.get_file_size() == 0
