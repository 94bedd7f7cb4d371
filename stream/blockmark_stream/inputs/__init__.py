"""Reads what users keep in files and pipes: posts, issued lists and keyrings."""
