"""A page about a model, in one HTML file that works offline."""
