"""Tests of other engines. `make test-vllm` and `make test-llama` install those and run them."""
