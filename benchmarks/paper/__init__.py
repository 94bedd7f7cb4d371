"""Redraws the paper's tables and figures on our models, beside our default detector."""
