"""Rewrites the graphs that Dynamo captures."""
