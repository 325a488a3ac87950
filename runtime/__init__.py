"""Process-level services that the other layers share: atomic file writes and thread pools."""
