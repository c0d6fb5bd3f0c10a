"""Loading, validation and inference of a bundle."""
