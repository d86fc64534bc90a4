"""Bytes to arrays or a table, each format by its library. What the contents mean is left to discovery."""
