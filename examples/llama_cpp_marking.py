"""Marks text from llama-cpp-python: python llama_cpp_marking.py KEYS TOKENIZER GGUF PAYLOAD PROMPT"""

import sys

import numpy as np
from llama_cpp import Llama, LogitsProcessorList

import blockmark


def complete(model, prompt, session, *, temperature, max_tokens):
    """The session sets the temperature and draws, so llama.cpp's own sampler is left to take the best logit."""
    prompt_tokens, rng = model.tokenize(prompt.encode(), special=True), np.random.default_rng()

    def mark(tokens, logits):
        written = tokens[len(prompt_tokens) :]
        if session.picks:
            return np.where(np.arange(len(logits)) == session.pick(written, logits / temperature), 0, -np.inf)
        return logits + session.bias(written, logits) + temperature * rng.gumbel(size=len(logits))

    answer = model(prompt_tokens, max_tokens=max_tokens, temperature=0, logits_processor=LogitsProcessorList([mark]))
    return answer["choices"][0]["text"]


if __name__ == "__main__":
    keys, tokenizer, path, payload, prompt = sys.argv[1:]
    model, temperature = Llama(path, verbose=False), 1.0
    session = blockmark.Session.create(
        blockmark.Keyring.load(keys),
        int(payload),
        tokenizer=tokenizer,
        temperature=temperature,
        end_tokens=[model.token_eos()],
    )
    print(complete(model, prompt, session, temperature=temperature, max_tokens=200))
