"""Transport over Flower's SuperLink and SuperNodes. Nothing here decides what a bank may release."""
