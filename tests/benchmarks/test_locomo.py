import json

from benchmarks.locomo.conversations import CONVERSATION_END_TIMESTAMP, read_conversations


def test_read_conversations_normalizes_malformed_evidence_ids(tmp_path):
    evidence_lists = [["D1:1; D1:02"], ["D:1:2", "D9:9"], ["D"], []]
    sample = {
        "qa": [
            {"question": "?", "evidence": evidence, "category": category}
            for evidence in evidence_lists
            for category in (1, 5)
        ],
        "conversation": {
            "session_1_date_time": "1:56 pm on 8 May, 2023",
            "session_1": [{"speaker": "Ada", "dia_id": f"D1:{number}", "text": "Hello"} for number in (1, 2)],
            "session_2_date_time": "1:56 pm on 9 May, 2023",
        },
    }
    data_path = tmp_path / "data.json"
    data_path.write_text(json.dumps([sample]))
    (conversation,) = read_conversations(data_path)
    assert [question.evidence_turn_ids for question in conversation.questions] == [{"D1:1", "D1:2"}, {"D1:2"}]
    assert [turn.timestamp for turn in conversation.turns] == [CONVERSATION_END_TIMESTAMP] * 2
