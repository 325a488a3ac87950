"""The graph models of the cross-bank study. They have no privacy guarantee, and no private code imports them."""
