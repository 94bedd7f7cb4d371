"""Prometheus metrics, and the self-checks behind them."""
