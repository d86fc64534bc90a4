"""The ways in which workers combine what they learn, a file for each."""
