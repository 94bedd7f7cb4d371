"""Makes a model generate several times faster on a CPU, for the benchmarks that need many texts.

The attention cache is in bfloat16, and so are matrix products where the CPU has units for it. The mark's own code is
untouched. Running this file measures how far the next-token distribution moves.
"""

import copy

import numpy as np
import torch
from numba import njit
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.cache_utils import DynamicLayer
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask
from transformers.pytorch_utils import Conv1D

_SPARE_TOKENS = 128
QUICK_TYPE = torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32


class _Rows:
    """Notes which rows of a batch have not ended. transformers goes on feeding the others an end token."""

    def __init__(self, model):
        self.going, self._ends = None, torch.tensor(model.generation_config.eos_token_id)
        model.get_input_embeddings().register_forward_pre_hook(self._note)

    def _note(self, _module, inputs):
        ended = torch.isin(inputs[0][:, -1], self._ends)
        self.going = (~ended).nonzero()[:, 0] if inputs[0].shape[1] == 1 and ended.any() and not ended.all() else None


class _PackedLinear(torch.nn.Module):
    def __init__(self, weight, bias, rows=None):
        super().__init__()
        self._rows = rows
        self._weight = torch.ops.mkldnn._reorder_linear_weight(weight.detach().to(QUICK_TYPE).contiguous(), 64)
        self._bias = None if bias is None else bias.detach().to(QUICK_TYPE)

    def forward(self, inputs):
        going = self._rows.going if self._rows else None
        some = inputs if going is None else inputs[going]
        outputs = torch.ops.mkldnn._linear_pointwise(
            some.to(QUICK_TYPE), self._weight, self._bias, "none", [], ""
        ).float()
        return (
            outputs
            if going is None
            else outputs.new_zeros(*inputs.shape[:-1], outputs.shape[-1]).index_copy_(0, going, outputs)
        )


def _append(layer, keys, values, *_, **__):
    """Writes into spare room, where transformers copies the whole cache for every token."""
    if not layer.is_initialized:
        layer.lazy_initialization(keys, values)
        layer.room = torch.empty(2, *keys.shape[:2], 0, keys.shape[3], dtype=torch.bfloat16)
    start = layer.get_seq_length()
    end = start + keys.shape[2]
    if end > layer.room.shape[3]:
        layer.room = torch.nn.functional.pad(layer.room, (0, 0, 0, end + _SPARE_TOKENS - layer.room.shape[3]))
    layer.room[:, :, :, start:end] = torch.stack([keys, values])
    layer.keys, layer.values = layer.room[:, :, :, :end]
    return layer.keys, layer.values


@njit(inline="always")
def _widen(half):
    return np.uint32(np.uint32(half) << np.uint32(16)).view(np.float32)


@njit(cache=True, fastmath=True)
def _attend_once(queries, room, visible):
    rows, heads, width = queries.shape
    mixed, scores = np.zeros_like(queries), np.empty(visible.shape[1], np.float32)
    for row in range(rows):
        for head in range(heads):
            shared = head * room.shape[2] // heads
            query, keys, values, total = (
                queries[row, head],
                room[0, row, shared],
                room[1, row, shared],
                mixed[row, head],
            )
            for token in range(len(scores)):
                score = np.float32(0)
                for place in range(width):
                    score += query[place] * _widen(keys[token, place])
                scores[token] = score if visible[row, token] else -1e4
            weights = np.exp(scores - scores.max())
            weights /= weights.sum()
            for token in range(len(scores)):
                if weights[token] > 1e-6:
                    for place in range(width):
                        total[place] += weights[token] * _widen(values[token, place])
    return mixed


def _attend(module, query, key, value, mask, scaling=None, **options):
    if query.shape[2] > 1:
        return sdpa_attention_forward(module, query, key.float(), value.float(), mask, scaling=scaling, **options)
    rows, tokens = len(query), key.shape[2]
    visible = torch.ones(rows, tokens, dtype=torch.bool) if mask is None else mask[:, 0, 0].expand(rows, tokens)
    queries = (query[:, :, 0] * (scaling or query.shape[3] ** -0.5)).contiguous()
    mixed = _attend_once(queries.numpy(), key._base.view(torch.uint16).numpy(), visible.contiguous().numpy())
    return torch.from_numpy(mixed)[:, None], None


def _draw(chances, num_samples):
    """One random number a row, where torch draws one for every token of the vocabulary."""
    totals = chances.cumsum(dim=1)
    return torch.searchsorted(totals, (1 - torch.rand(len(totals), num_samples)) * totals[:, -1:])


def quicken(model):
    """Also changes torch's sampler and transformers' cache for the whole process."""
    if model.device.type != "cpu" or not torch.backends.mkldnn.is_available():
        return model
    DynamicLayer.update, torch.multinomial = _append, _draw
    AttentionInterface.register("quick", _attend)
    AttentionMaskInterface.register("quick", sdpa_mask)
    model.set_attn_implementation("quick")
    rows = _Rows(model)
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if name == "lm_head":
                # GPT-2's logits are near -100, where bfloat16 is coarse. Shifting them all changes no chance.
                setattr(parent, name, _PackedLinear(child.weight - child.weight[:5000].mean(dim=0), None))
            elif isinstance(child, torch.nn.Linear | Conv1D):
                weight = child.weight.T if isinstance(child, Conv1D) else child.weight
                setattr(parent, name, _PackedLinear(weight, child.bias, rows))
            elif type(child).__name__ == "NewGELUActivation":
                setattr(parent, name, torch.nn.GELU("tanh"))
    return model


def main():
    from benchmarks import corpus
    from blockmark.generation import Generator, Sampling

    data, body = corpus.arguments(__doc__).parse_args().data, []
    for name in (corpus.MODEL, corpus.CHAT_MODEL):
        generator = Generator(name, Sampling())
        tokens = torch.tensor([generator.encode_prompt(row["text"])[:40] for row in corpus.rows(data, "c4")[:16]])
        quick = quicken(copy.deepcopy(generator.model))
        made = quick.generate(
            tokens, max_new_tokens=40, min_new_tokens=40, output_logits=True, return_dict_in_generate=True
        )
        with torch.inference_mode():
            exact = generator.model(made.sequences, use_cache=False).logits[:, 39:-1].log_softmax(2)
        moved = (exact.exp() * (exact - torch.stack(made.logits, 1).log_softmax(2))).sum(2)
        body.append([name, moved.numel(), f"{moved.mean():.4f}"])
    corpus.table(["Model", "Tokens", "KL divergence from float32, nats a token"], body)


if __name__ == "__main__":
    main()
