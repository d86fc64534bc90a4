"""Files to samples. Nothing here knows of models or training."""
