"""Placing, starting and connecting the processes that train together."""
