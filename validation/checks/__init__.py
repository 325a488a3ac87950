"""The checks of `dpxfin validate`, and the planted defects that show that they can fail."""
