"""A recorded run's health, with no server."""

from layerdiff_analysis.health.scan import HealthScan
from layerdiff_core.format.codec import decode_frame


def health_findings(source):
    scan = HealthScan()
    for key in sorted(source.frame_keys()):
        scan.add(decode_frame(source.read_frame(key)))
    return scan.findings()
