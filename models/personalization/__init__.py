"""A released model combined with one bank's own rows. The result is internal and has no privacy guarantee."""
