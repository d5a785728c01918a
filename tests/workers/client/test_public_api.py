"""The names that `pathrank` exports, and the effect of using them on the host process."""

import json
import subprocess
import sys
import time

import pathrank

# It runs in a new process, because import-time changes would have happened before a test in this process starts.
HOST_PROGRAM = """
import csv, json, logging, sys

def get_global_state():
    loggers = {"root": logging.root, **logging.root.manager.loggerDict}
    configured_loggers = {}
    for name, logger in loggers.items():
        if isinstance(logger, logging.Logger):
            # A NullHandler has no effect on the host's output, and libraries conventionally add one.
            handlers = [repr(handler) for handler in logger.handlers if not isinstance(handler, logging.NullHandler)]
            if logger.level or handlers or logger.filters or logger.disabled or not logger.propagate:
                configured_loggers[name] = [logger.level, handlers, len(logger.filters), logger.disabled]
    return {
        "csv_limit": csv.field_size_limit(),
        "loggers": configured_loggers,
        "disabled_level": logging.root.manager.disable,
        "logging_hooks": repr([logging.getLoggerClass(), logging.getLogRecordFactory(), logging.lastResort]),
    }

# Every call that sets the limit is recorded, so that a temporary change is detected too.
limit_changes = []
field_size_limit = csv.field_size_limit

def record_limit_change(*new_limit):
    limit_changes.extend(new_limit)
    return field_size_limit(*new_limit)

csv.field_size_limit = record_limit_change
state_before = get_global_state()

import pathrank

events_path = sys.argv[1]
request = pathrank.request_from_paths("host", [["app", "cdn"]])
pathrank.rank(request, events=events_path)
ranker = pathrank.Ranker(events_path)
assert ranker.shadow(request).fallback is None
with pathrank.Client() as client:
    client.send_event("host", "open", "post")
    ranking = client.rank(request, timeout=60)
    client.send_feedback(ranking, ranking.related[0], 1)

print(json.dumps({
    "before": state_before,
    "after": get_global_state(),
    "limit_changes": limit_changes,
    "features": list(ranker.profile("host").weights),
}))
"""


def test_importing_the_client_does_not_import_worker_dependencies():
    worker_modules = {"faust", "onnxruntime", "numpy", "redis", "aiokafka", "networkx"}
    program = (
        "import sys, pathrank.client.http_transport, pathrank.client.kafka_transport; "
        "from pathrank import AsyncClient, Client, Ranking, request_from_networkx, to_dict; "
        f"print({worker_modules} & sys.modules.keys())"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"


def test_every_public_name_resolves():
    assert [getattr(pathrank, name).__name__ for name in pathrank.__all__] == pathrank.__all__


def test_public_api_does_not_change_the_csv_limit_or_logging_configuration(shared_stack, tmp_path):
    # The cell exceeds the `csv` module's default limit of 131,072 characters.
    long_cell = "word, " * 30_000
    events_path = tmp_path / "events.csv"
    events_path.write_text(
        f'agent_id,type,item_id,timestamp,features,body\nhost,save,post,{int(time.time())},rust,"{long_cell}"\n'
    )

    command = [sys.executable, "-c", HOST_PROGRAM, events_path]
    report = json.loads(subprocess.check_output(command, env=shared_stack.environment))

    assert report["features"] == ["rust"]
    assert report["after"] == report["before"]
    assert report["limit_changes"] == []
