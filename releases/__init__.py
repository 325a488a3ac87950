"""The release format: privacy statement, card, manifest, signatures and verification."""
