"""The training loop and what it records. Knows no data file format."""
