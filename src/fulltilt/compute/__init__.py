"""Device arrays and users' own kernels. Nothing here imports torch."""
