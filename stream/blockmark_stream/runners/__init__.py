"""The hosts of the step. Each only feeds it from one kind of source, and stores what comes out."""
