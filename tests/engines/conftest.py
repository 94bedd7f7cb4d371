import os

from dev.vllm_on_cpu import ENVIRONMENT

os.environ.update(ENVIRONMENT)  # before vLLM is imported
