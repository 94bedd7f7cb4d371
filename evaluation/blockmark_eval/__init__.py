"""Measures marks on a user's own model and texts, and plans a deployment. Nothing here is used to mark or detect."""
