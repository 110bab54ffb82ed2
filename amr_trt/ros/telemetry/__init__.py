"""The live view, and Prometheus metrics. The watchdog serves its own, to outlive the pipeline."""
