"""CUDA C on the CPU, compiled by the host's C++ compiler."""
