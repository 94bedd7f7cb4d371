"""The durable store of updates, alerts and their evidence, with its searches and its erasure."""
