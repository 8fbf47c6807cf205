"""The halves' messages, in the envelopes that vLLM carries."""

from dataclasses import dataclass
from typing import cast

from typing_extensions import override
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorMetadata,
    KVConnectorWorkerMetadata,
)

from kvferry.connectors.messages import Plan, Report


@dataclass
class PlanMetadata(KVConnectorMetadata):
    plan: Plan


@dataclass
class ReportMetadata(KVConnectorWorkerMetadata):
    report: Report

    @override
    def aggregate(self, other: KVConnectorWorkerMetadata) -> "ReportMetadata":
        return ReportMetadata(self.report.merged(cast(ReportMetadata, other).report))
