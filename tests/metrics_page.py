"""Reads /metrics as Prometheus does."""

import time

from prometheus_client.parser import text_string_to_metric_families


def samples(page, name):
    """Each series by its labels' values, in the order of the labels' names."""
    found = [s for family in text_string_to_metric_families(page) for s in family.samples if s.name == name]
    series = {tuple(value for _, value in sorted(sample.labels.items())): sample.value for sample in found}
    assert len(series) == len(found), "a series stands twice"
    return series


def wait_for_metric(server, name, holds):
    """The API process looks at the workers' figures every few seconds."""
    deadline = time.monotonic() + 30
    while not any(map(holds, (seen := samples(server.get("/metrics"), name)).values())):
        assert time.monotonic() < deadline, seen
        time.sleep(0.2)
