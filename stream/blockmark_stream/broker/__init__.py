"""Talks to Kafka as a plain client, without Faust: connections, topics, the producer and the generator worker."""
