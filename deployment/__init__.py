"""Banks and a coordinator in separate processes. Only the modules in `flower` need Flower."""
