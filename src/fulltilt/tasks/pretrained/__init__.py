"""Starting from a network that has been trained on other photos: its weights, a new head, and fine-tuning."""
