"""Local services for tests, benchmarks and development. Not part of the installed package."""
