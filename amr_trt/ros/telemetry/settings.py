"""The two parameters that turn telemetry on. While it is off, nothing else of it is imported."""

from amr_trt.core.options import Option

METRICS_OPTIONS = {
    "metrics_port": Option(int, 0, "For Prometheus to scrape; 0 for none.", between=(0, 65535)),
    "metrics_address": Option(str, "127.0.0.1", "To listen on; 0.0.0.0 for every network."),
}
