"""A step as a graph of ops on values, whose sizes and numbers may be symbols."""
