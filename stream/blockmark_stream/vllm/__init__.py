"""Marks the answers of a vLLM server. docs/vllm.md describes it.

The middleware, in the API server, gives each generation a signed ticket and records what was written.
The processor, beside the model, marks by that ticket and lets nothing be written without one.
"""

PROCESSOR = "blockmark_stream.vllm.processor:MarkProcessor"
MIDDLEWARE = "blockmark_stream.vllm.middleware.MarkMiddleware"
ACCOUNT_HEADER, PAYLOAD_HEADER = "X-Blockmark-Account", "X-Blockmark-Payload"
