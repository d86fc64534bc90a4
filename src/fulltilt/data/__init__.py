"""From what a user has to a manifest, and from that to splits. Nothing here knows of models or imports torch."""
