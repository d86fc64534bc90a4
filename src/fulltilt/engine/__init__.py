"""The CPU engine: graph capture, rewriting, fused ops and the training step."""
