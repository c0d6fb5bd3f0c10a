"""Wire messages, topics and ZeroMQ transport."""
