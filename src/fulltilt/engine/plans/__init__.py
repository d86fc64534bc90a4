"""From a graph to a plan: a flat list of kernel calls, with its memory laid out."""
