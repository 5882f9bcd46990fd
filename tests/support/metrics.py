"""Reads a server's Prometheus metrics."""

from urllib.request import ProxyHandler, build_opener

from prometheus_client.parser import text_string_to_metric_families


def scrape(server):
    """(name, *label values) → value."""
    address = server.events("serving metrics")[-1]["address"]
    with build_opener(ProxyHandler({})).open(f"http://{address}/metrics", timeout=20) as page:
        families = list(text_string_to_metric_families(page.read().decode()))
    return {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}
