"""Settings, seeding, file I/O, statistics and console output."""
