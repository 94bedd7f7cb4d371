"""Lets vLLM's CUDA wheel serve on a CPU, for tests: five operations are done in plain torch.

Four are in C++ that the wheel lacks. The fifth, the random draw, would take a second a token in Triton's interpreter.
"""

import os

import torch


def write_cache(key, value, key_cache, value_cache, slot_mapping, *_, **__):
    """Caches have the shape (blocks, heads, tokens of a block, width)."""
    real, block_size = slot_mapping >= 0, key_cache.shape[2]
    slots = slot_mapping[real]
    for cache, new in ((key_cache, key), (value_cache, value)):
        cache[slots // block_size, :, slots % block_size] = new[: len(real)][real]


def attend(*, query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, block_table, **_):
    """Pads all requests to one shape, and attends in one call."""
    counts = query_start_loc.diff().long()
    lengths, steps = seq_lens[: len(counts)].long(), torch.arange(int(counts.max()))
    blocks = block_table[: len(counts), : -(-int(lengths.max()) // key_cache.shape[2])].long()
    keys, values = (cache[blocks].transpose(1, 2).flatten(2, 3) for cache in (key_cache, value_cache))
    real = steps < counts[:, None]
    queries = query.new_zeros(*real.shape, *query.shape[1:])
    queries[real] = query
    visible = torch.arange(keys.shape[2]) <= ((lengths - counts)[:, None] + steps)[:, None, :, None]
    mixed = torch.nn.functional.scaled_dot_product_attention(
        queries.transpose(1, 2), keys.nan_to_num(), values.nan_to_num(), visible, scale=scale, enable_gqa=True
    )
    output[:] = mixed.transpose(1, 2)[real]


def draw(logits, expanded_idx_mapping, temperature, seed, pos, **_):
    slots = expanded_idx_mapping.long()
    seeds = (hash(pair) % 2**63 for pair in zip(seed[slots].tolist(), pos.tolist(), strict=True))
    uniform = torch.stack([torch.rand(1, generator=torch.Generator().manual_seed(own)) for own in seeds])
    totals = logits.float().softmax(1).cumsum(1)
    drawn = torch.searchsorted(totals, (1 - uniform) * totals[:, -1:])[:, 0]
    return torch.where(temperature[slots] == 0, logits.argmax(1), drawn)


def install():
    from vllm import _cpu_ops
    from vllm.platforms.cpu import CpuPlatform
    from vllm.v1.sample.ops import topk_topp_sampler
    from vllm.v1.watermarking import watermarker
    from vllm.v1.worker.gpu.sample import logprob, sampler

    _cpu_ops.cpu_attn_reshape_and_cache, _cpu_ops.cpu_attention_with_kv_cache = write_cache, attend
    _cpu_ops.cpu_attn_get_scheduler_metadata = lambda **_: None
    torch.ops._C.init_cpu_memory_env = lambda *_: None
    sampler.gumbel_sample = watermarker.gumbel_sample = draw
    # Logprobs, top-k and top-p would work in the interpreter, but take most of the time. The last two have vLLM's code.
    logprob.compute_token_logprobs = lambda logits, tokens: logits.float().log_softmax(1).gather(1, tokens.long())
    topk_topp_sampler.HAS_TRITON = False
    topk_topp_sampler.apply_top_k_top_p_cpu = topk_topp_sampler.apply_top_k_top_p_pytorch
    if os.environ.get("ASYNC_SCHEDULING_ON_CPU"):
        settle = CpuPlatform.check_and_update_config

        def as_on_a_gpu(config):
            settle(config)
            config.scheduler_config.async_scheduling = True

        CpuPlatform.check_and_update_config = staticmethod(as_on_a_gpu)
