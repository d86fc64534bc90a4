"""Flags and printing, a file per command. Torch is imported only once a command runs."""
