"""Pictures, raw or compressed."""
