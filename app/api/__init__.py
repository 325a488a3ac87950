"""The typed functions behind the commands. `dpxfin` itself exports them."""
