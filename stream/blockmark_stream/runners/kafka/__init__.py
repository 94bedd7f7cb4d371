"""Runs the step on Kafka. This package alone needs the `kafka` extra."""
