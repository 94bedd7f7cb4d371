"""Kafka: the Faust processor, the generator worker, and a producer for users' own programs."""
