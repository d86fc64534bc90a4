"""The step on an NVIDIA GPU: channels-last, cuDNN tuning, fused updates and checked CUDA graphs."""
