"""`pathrank evaluate`: compares a model with the static scorer on rated requests."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from pathrank.cli import history as rated_history
from pathrank.cli.arguments import ColumnsOption, ItemsOption, TypeThresholdsOption, parse_csv_options
from pathrank.cli.common import (
    ConfigOption,
    JsonOption,
    load_command_settings,
    print_json,
    print_stderr,
    should_print_json,
)
from pathrank_schemas.errors import PathrankError

if TYPE_CHECKING:
    from pathrank.settings import Settings
    from pathrank_models.evaluation.comparison import Comparison
    from pathrank_models.evaluation.examples import LabeledExample
    from pathrank_models.evaluation.replay import History
    from pathrank_models.ssm.card import ModelCard

_METRIC_TITLES = {
    "mrr": "MRR",
    "ndcg": "NDCG@10",
    "precision": "precision in top 10",
    "distinct_entities": "entities in top 10",
    "spearman": "Spearman",
    "spearman_at_position": "at equal positions",
}
_MIN_PRINTED_P_VALUE = 0.001


def evaluate_model(
    model_directory: Annotated[
        Path | None, typer.Option("--model", metavar="DIR", help="A model directory. [default: the pretrained model]")
    ] = None,
    requests_path: rated_history.RequestsOption = None,
    feedback_path: rated_history.FeedbackOption = None,
    events_path: rated_history.EventsOption = None,
    columns: ColumnsOption = None,
    type_thresholds: TypeThresholdsOption = None,
    items_path: ItemsOption = None,
    rankings_path: rated_history.RankingsOption = None,
    since: rated_history.SinceOption = None,
    agent_id: Annotated[str | None, typer.Option("--agent", metavar="ID", help="Only this agent's requests.")] = None,
    seed: rated_history.SeedOption = 0,
    json_flag: JsonOption = False,
    config_path: ConfigOption = None,
) -> None:
    """Compare a model with the static scorer, on rated requests in its scope that it was not trained on."""
    from pathrank_models.evaluation.comparison import compare_with_static
    from pathrank_models.ssm.artifact import PRETRAINED_MODEL_DIRECTORY, ModelArtifact
    from pathrank_models.ssm.inference import load_verified_session

    settings = load_command_settings(config_path)
    artifact = ModelArtifact.read(model_directory or PRETRAINED_MODEL_DIRECTORY)
    # An unusable model is reported before the history is read, which can be slow.
    load_verified_session(artifact)
    files = rated_history.HistoryFiles(
        requests=requests_path, feedback=feedback_path, events=events_path, rankings=rankings_path
    )
    csv_options = parse_csv_options(columns, type_thresholds, items_path, reads_events=bool(events_path))
    with rated_history.open_history(
        settings, files, agent_id=agent_id, since=since, csv_options=csv_options
    ) as history:
        examples = _select_held_out_examples(history, artifact.card, settings)
        comparison = compare_with_static(examples, artifact, seed)
        if should_print_json(json_flag):
            print_json(comparison)
        else:
            _print_comparison(comparison)


def _select_held_out_examples(history: History, card: ModelCard, settings: Settings) -> list[LabeledExample]:
    """Return the examples on which the model can be evaluated. Raises PathrankError if there are none."""
    from pathrank_models.evaluation.comparison import select_unseen_examples

    examples = select_unseen_examples(history, card, settings)
    if skipped_count := len(history.requests) - len(examples):
        print_stderr(
            f"left out {skipped_count} of {len(history.requests)} rated requests: the model was trained on them, "
            "their agent is outside its scope, or none of their candidate paths is rated"
        )
    if not examples:
        raise PathrankError(
            "not enough data: there is no held-out request to evaluate on. A request is held out if its timestamp "
            "is later than that of every request that the model was trained on"
        )
    return examples


def _print_comparison(comparison: Comparison) -> None:
    """Print a table with one row per metric and hop group, followed by the p-value of the Spearman correlation."""
    from rich.console import Console
    from rich.table import Column, Table

    numeric_headers = ("requests", "static", "model", "gain, 95% interval")
    numeric_columns = [Column(header, justify="right") for header in numeric_headers]
    table = Table("metric", "hops", *numeric_columns, box=None)
    for metric_name, results_by_hop_group in comparison.metrics.items():
        for row_index, (hop_group, result) in enumerate(results_by_hop_group.items()):
            lower_bound, upper_bound = result.interval
            table.add_row(
                _METRIC_TITLES[metric_name] if row_index == 0 else "",
                hop_group,
                str(result.request_count),
                f"{result.static:.3f}",
                f"{result.model:.3f}",
                f"{lower_bound:+.3f} to {upper_bound:+.3f}",
            )
    console = Console(markup=False, highlight=False)
    console.print(f"Model {comparison.model} on {comparison.request_count} held-out requests", table)

    if comparison.examination:
        curve = " ".join(f"{value:.2f}" for value in comparison.examination)
        console.print(f"Corrected for the estimated examination of each position: {curve}")
    if "3+" not in comparison.metrics["mrr"]:
        console.print("The multi-hop gain is not measurable: no request compares a positively rated 3+ hop result.")
    for metric_name, subject in ("spearman", "with ratings"), ("spearman_at_position", "at equal positions"):
        correlation = comparison.metrics.get(metric_name, {}).get("all")
        if correlation is None:
            continue
        p_value = correlation.p_value or 0
        if p_value == 1 and not correlation.model:
            console.print(f"The model's correlation {subject} is not measurable: too few ratings differ.")
            continue
        p_value_text = f"< {_MIN_PRINTED_P_VALUE}" if p_value < _MIN_PRINTED_P_VALUE else f"= {p_value:.3f}"
        console.print(f"The model's correlation {subject} has p {p_value_text}.")
