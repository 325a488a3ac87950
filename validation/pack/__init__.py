"""The validation pack: the evidence on one release and one bank's table, in the order of SR 11-7."""
