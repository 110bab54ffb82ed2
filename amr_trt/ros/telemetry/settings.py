"""The parameters that turn the metrics and the live view on. Until then, neither is imported."""

from amr_trt.core.options import Option

METRICS_OPTIONS = {
    "metrics_port": Option(
        int, 0, "The port that Prometheus scrapes; 0 for none.", between=(0, 65535)
    ),
    "metrics_address": Option(
        str, "127.0.0.1", "The IP address of the metrics; 0.0.0.0 serves every network."
    ),
}
VIEW_OPTIONS = {
    "view_port": Option(
        int, 0, "The port of the live view's page; 0 for none.", between=(0, 65535)
    ),
    "view_address": Option(
        str, "127.0.0.1", "The IP address of the live view; 0.0.0.0 lets every network watch."
    ),
}
