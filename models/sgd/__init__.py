"""DP-SGD on PyTorch, for the built-in networks and for custom modules."""
