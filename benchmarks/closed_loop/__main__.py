"""The true quality of what pathrank serves, as it learns from the ratings of simulated users."""

import argparse
import gc
import json
import time
from importlib import import_module
from pathlib import Path
from random import Random

from benchmarks.closed_loop.simulation import run_simulation
from benchmarks.closed_loop.users import USERS
from benchmarks.ranking_quality import parse_positive_integer, print_table

_DEFAULT_REQUEST_COUNTS = {"metaqa": 30_000, "locomo": 6_000, "movielens": 10_000}
# The history holds millions of objects without reference cycles, which frequent collections would scan in vain.
_GARBAGE_COLLECTION_THRESHOLD = 200_000


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.closed_loop", description=__doc__)
    parser.add_argument("data_set", choices=_DEFAULT_REQUEST_COUNTS)
    parser.add_argument("data", type=Path, help="the directory of MetaQA or MovieLens, or a file like locomo10.json")
    parser.add_argument("--user", choices=USERS, default="position", help="the kind of user (default: position)")
    parser.add_argument("--requests", type=parse_positive_integer, help=f"default: {_DEFAULT_REQUEST_COUNTS}")
    parser.add_argument("--seed", type=int, default=0, help="selects the traffic, the ratings and the test queries")
    parser.add_argument("--json", action="store_true", help="print JSON instead of tables")
    arguments = parser.parse_args()

    gc.set_threshold(_GARBAGE_COLLECTION_THRESHOLD)
    # Only LoCoMo needs the libraries for sentence embeddings.
    loader = import_module(f"benchmarks.closed_loop.{arguments.data_set}")
    try:
        workload = loader.load_workload(arguments.data, Random(f"workload {arguments.seed}"))
    except OSError as error:
        raise SystemExit(f"cannot read {error.filename}: {error.strerror}") from None
    request_count = arguments.requests or _DEFAULT_REQUEST_COUNTS[arguments.data_set]
    report = run_simulation(workload, USERS[arguments.user], request_count, arguments.seed)
    report["cpu_seconds"] = round(time.process_time())
    if arguments.json:
        print(json.dumps(report))
        return

    print_table("requests", {str(window.pop("requests")): window for window in report["windows"]})
    trained_at = {event["model"]: event["requests"] for event in report["events"] if event["action"] == "train"}
    rows = {f"{version}, from {trained_at[version]} requests": row for version, row in report["models"].items()}
    print_table("on the test queries", {"static": report["static"]} | rows)
    for name in (
        "live_model",
        "rollouts_completed",
        "model_share_after_completion",
        "training_cpu_seconds",
        "cpu_seconds",
    ):
        print(f"{name}: {report[name]}")


if __name__ == "__main__":
    main()
