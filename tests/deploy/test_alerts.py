"""Checks with Prometheus's `promtool` that each alert fires on its own failure condition and on no other."""

import re
import subprocess
from pathlib import Path

import pytest
import yaml
from prometheus_client import generate_latest

from pathrank.observability import metrics

PROMETHEUS_DIRECTORY = Path(__file__).parents[2] / "deploy/prometheus"
RULES_PATH = PROMETHEUS_DIRECTORY / "alerts.yml"
RULES = yaml.safe_load(RULES_PATH.read_text())["groups"][0]["rules"]
# In promtool's notation, "a+bxn" is n + 1 samples that start at a and increase by b, and "_" is a missing sample.
HEALTHY_SERIES = {
    **{f'up{{job="pathrank", role="{role}"}}': "1x30" for role in ("ingest", "rank", "evaluate", "api")},
    "pathrank_ready": "1x30",
    'pathrank_lag_records{role="ingest", topic="events"}': "90000-1000x30",
    "pathrank_rankings_total": "0+1000x30",
    "pathrank_unpersonalised_total": "0+1x30",
    "pathrank_fallbacks_total": "0+10x30",
    'pathrank_dead_letters_total{topic="events"}': "5x30",
    "pathrank_refills_total": "1x30",
    'pathrank_missing_records_total{topic="events"}': "0x30",
    'pathrank_missing_records_total{topic="requests"}': "0x20 500x10",
    'pathrank_records_total{topic="requests"}': "0+2000x30",
    'pathrank_expired_requests_total{reason="ttl"}': "0+1x30",
    'pathrank_unknown_fields_total{topic="events", likely_field="other"}': "0+10x30",
    "pathrank_shadow_restarts_total": "1x30",
    'pathrank_api_responses_total{route="/v1/rank", status="200"}': "0+1000x30",
    'pathrank_api_responses_total{route="/v1/rank", status="503"}': "0+1x30",
    'pathrank_api_unlogged_requests_total{reason="buffer_full"}': "0x30",
    'pathrank_trainings_total{outcome="failed"}': "0x30",
    'pathrank_evaluate_errors_total{cause="exception"}': "0x30",
    'pathrank_unreadable_records_total{topic="feedback"}': "0+10x30",
    'pathrank_decisions_total{action="rollback"}': "0x30",
    'pathrank_rank_seconds_bucket{le="0.05"}': "0+1000x30",
    'pathrank_rank_seconds_bucket{le="1"}': "0+1000x30",
    'pathrank_rank_seconds_bucket{le="+Inf"}': "0+1000x30",
}
# For each alert, the series that replace healthy ones to make it fire.
FAILURE_SERIES_BY_ALERT = {
    "PathrankRoleDown": {'up{job="pathrank", role="rank"}': "1x5 _x25"},
    "PathrankNotReady": {"pathrank_ready": "1x5 0x25"},
    "PathrankLag": {'pathrank_lag_records{role="ingest", topic="events"}': "0+1000x30"},
    "PathrankUnpersonalised": {"pathrank_unpersonalised_total": "0+100x30"},
    "PathrankSlowRankings": {'pathrank_rank_seconds_bucket{le="0.05"}': "0+900x30"},
    "PathrankFallbacks": {"pathrank_fallbacks_total": "0+100x30"},
    "PathrankDeadLetters": {'pathrank_dead_letters_total{topic="events"}': "0x20 1x10"},
    "PathrankRollback": {'pathrank_decisions_total{action="rollback"}': "0x20 1x10"},
    "PathrankRefill": {"pathrank_refills_total": "0x20 16x10"},
    "PathrankIncompleteRebuild": {'pathrank_missing_records_total{topic="events"}': "0x20 500x10"},
    "PathrankExpiredRequests": {'pathrank_expired_requests_total{reason="ttl"}': "0+15x30"},
    "PathrankUnknownFields": {'pathrank_unknown_fields_total{topic="requests", likely_field="max_hops"}': "_x20 1x10"},
    "PathrankShadowRestarts": {"pathrank_shadow_restarts_total": "0x20 1x10"},
    "PathrankApiUnavailable": {'pathrank_api_responses_total{route="/v1/rank", status="503"}': "0+50x30"},
    "PathrankApiErrors": {'pathrank_api_responses_total{route="/v1/rank", status="500"}': "_x20 1x10"},
    "PathrankApiUnloggedRequests": {'pathrank_api_unlogged_requests_total{reason="buffer_full"}': "0x20 1x10"},
    "PathrankTrainingFailed": {'pathrank_trainings_total{outcome="failed"}': "0x20 1x10"},
    "PathrankEvaluateErrors": {'pathrank_evaluate_errors_total{cause="exception"}': "0x20 1x10"},
}


def build_rule_test(series_overrides, expected_alerts):
    """Return a promtool test case that expects exactly `expected_alerts` to be firing after 25 minutes."""
    input_series = HEALTHY_SERIES | series_overrides
    return {
        "interval": "1m",
        "input_series": [{"series": series, "values": values} for series, values in input_series.items()],
        "promql_expr_test": [
            {
                "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
                "eval_time": "25m",
                "exp_samples": [{"labels": f'{{alertname="{alert}"}}', "value": 1} for alert in expected_alerts],
            }
        ],
    }


@pytest.mark.apache_kafka
def test_each_alert_fires_only_on_its_failure_condition(tmp_path):
    assert FAILURE_SERIES_BY_ALERT.keys() == {rule["alert"] for rule in RULES}
    rule_tests = [build_rule_test({}, expected_alerts=[])]
    rule_tests += [build_rule_test(series, [alert]) for alert, series in FAILURE_SERIES_BY_ALERT.items()]
    tests_path = tmp_path / "tests.yml"
    tests_path.write_text(yaml.safe_dump({"rule_files": [str(RULES_PATH)], "tests": rule_tests}))
    subprocess.run(["promtool", "test", "rules", tests_path], check=True)
    subprocess.run(["promtool", "check", "config", PROMETHEUS_DIRECTORY / "prometheus.yml"], check=True)


def test_alerts_reference_only_exported_metrics():
    exported_metrics = set(re.findall(r"# TYPE (\w+)", generate_latest().decode()))
    assert metrics.READY.describe()[0].name in exported_metrics
    metric_name_pattern = re.compile(r"(pathrank_\w+?)(?:_bucket)?\b")
    referenced_metrics = {name for rule in RULES for name in metric_name_pattern.findall(rule["expr"])}
    assert referenced_metrics <= exported_metrics
