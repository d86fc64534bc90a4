"""Why a GPU is unused: a probe records a snapshot, and rules judge it. Nothing here imports torch."""
