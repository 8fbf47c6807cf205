"""The dashboard and the manual name the series that Prometheus really gets."""

import json
import re
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import prometheus_client as prometheus
import pytest

from kvferry.connectors.vllm.metrics import Metrics

ROOT = Path(__file__).parents[2]
NAME = r"vllm:kvferry_\w+"


@pytest.fixture(scope="module")
def series():
    """Maps each exported name to its labels."""
    registry = prometheus.CollectorRegistry()
    kinds = [prometheus.Gauge, prometheus.Counter, prometheus.Histogram]
    types = {kind: partial(kind, registry=registry) for kind in kinds}
    config = SimpleNamespace(kv_transfer_config=None)
    Metrics(["file:///kv"], config, types, ["model_name", "engine"], {0: ["m", "0"]})
    return {s.name: set(s.labels) for family in registry.collect() for s in family.samples}


def test_each_query_names_real_metrics_and_labels(series):
    dashboard = json.loads((ROOT / "dashboards" / "grafana.json").read_text())
    queries = [t["expr"] + t["legendFormat"] for p in dashboard["panels"] for t in p["targets"]]
    queries += [v["query"] for v in dashboard["templating"]["list"] if v["type"] == "query"]
    assert queries
    for query in queries:
        names = re.findall(r"vllm:\w+", query)
        assert names, query
        labels = re.findall(r"by \((.*?)\)|(\w+)=~?\"|\{\{(\w+)|, (\w+)\)$", query)
        used = set(re.findall(r"\w+", str(labels))) - {"instance"}  # Prometheus adds that one.
        for name in names:
            assert used <= series[name], query


def test_the_manual_lists_every_metric_and_no_other(series):
    exported = {re.sub(r"_(bucket|count|sum)$", "", n) for n in series if "_created" not in n}
    assert set(re.findall(NAME, (ROOT / "docs" / "metrics.md").read_text())) == exported
    assert set(re.findall(NAME, (ROOT / "docs" / "operations.md").read_text())) <= exported
