"""What this machine offers. Nothing here imports torch."""
