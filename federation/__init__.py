"""Banks, the server and the round loop that joins them."""
