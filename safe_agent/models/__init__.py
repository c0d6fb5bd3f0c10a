"""Networks, losses, the normalizer and action distributions."""
