"""Measures what each device is worth, and compares such reports."""
