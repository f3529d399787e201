def blamed(report):
    return [culprit.module for culprit in report.culprits]


def assert_passes(report):
    assert report.verdict in ("identical", "within_noise"), report.summary
