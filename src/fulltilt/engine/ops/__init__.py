"""The ops that captured graphs call. Each has kernels, and a plain PyTorch definition to fall back on."""
