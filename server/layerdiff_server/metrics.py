"""What one process counts for Prometheus. No label holds a user's text."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from layerdiff_core.format.frame import Frame


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Histogram(
            "layerdiff_request_seconds",
            "Time to answer a request.",
            ["method", "route", "status"],
            buckets=(0.01, 0.05, 0.25, 1, 5, 30),
            registry=registry,
        )
        self.comparisons = Histogram(
            "layerdiff_comparison_seconds",
            "Time to compute or extend a comparison.",
            ["verdict"],
            buckets=(0.1, 0.5, 2, 10, 60, 300),
            registry=registry,
        )
        self.comparison_failures = Counter(
            "layerdiff_comparison_failures", "Comparisons that raised.", registry=registry
        )
        self.queued = Gauge(
            "layerdiff_comparisons_queued",
            "Jobs waiting or running in the store.",
            registry=registry,
        )
        self.findings = Gauge(
            "layerdiff_audit_findings", "Findings of audits in the store.", registry=registry
        )
        self.replayed = Counter(
            "layerdiff_audit_tokens", "Tokens checked against a reference.", registry=registry
        )
        self._frames = Counter(
            "layerdiff_frames", "Frames acknowledged.", ["outcome"], registry=registry
        )
        self._bytes = Counter("layerdiff_frame_bytes", "Bytes of frames stored.", registry=registry)
        self._rows = Counter("layerdiff_rows", "Row summaries stored.", registry=registry)

    def count_frame(self, frame: Frame, size: int, is_new: bool) -> None:
        self._frames.labels("stored" if is_new else "duplicate").inc()
        if is_new:
            self._bytes.inc(size)
            self._rows.inc(sum(len(item.rows) for item in frame.passes))
