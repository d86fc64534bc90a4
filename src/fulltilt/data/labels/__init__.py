"""What the labels of any kind of data are, and whether they can be learned."""
