"""From a kind of data to a network and a recipe, and from a stored run back to predictions."""
