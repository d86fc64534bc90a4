"""Series over time, with one channel or several."""
