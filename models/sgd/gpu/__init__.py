"""DP-SGD on a CUDA device: its kernels, its samplers, and the loop that keeps every step on the device."""
