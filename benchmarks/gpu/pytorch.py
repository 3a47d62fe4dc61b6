"""Times a Llama's shape in PyTorch, with Q, K and V joined, and gate and up joined."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

Linear = Callable[[Tensor], Tensor]

_GROUP, _INNER_TILES = 32, 8


def prefill_speed(
    config: dict[str, Any], prompt: int, repetitions: int, device: str = "cuda"
) -> float:
    """Return the tokens a second of one chunk in bf16, up to its greedy token."""
    step = _llama(config, _bf16, prompt, device)
    tokens = torch.randint(config["vocab_size"], (prompt,), device=device)
    positions = torch.arange(prompt, device=device)
    return prompt / _median_seconds(lambda: step(tokens, positions).item(), repetitions)


def decode_speed(config: dict[str, Any], count: int, repetitions: int) -> float:
    """Return the tokens a second of greedy decoding in int4, with each step as one CUDA graph."""
    step = _llama(config, _int4, count, "cuda")
    token, position = (torch.zeros(1, dtype=torch.long, device="cuda") for _ in range(2))
    with torch.cuda.stream(torch.cuda.Stream()):  # a graph must be warmed up on another stream
        step(token, position)
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        token.copy_(step(token, position))
        position += 1

    def decode() -> None:
        position.zero_()
        for _ in range(count):
            graph.replay()
            token.item()

    return count / _median_seconds(decode, repetitions)


def _bf16(outputs: int, depth: int, device: str) -> Linear:
    weights = torch.randn(outputs, depth, dtype=torch.bfloat16, device=device) * depth**-0.5
    return lambda x: functional.linear(x, weights)


def _int4(outputs: int, depth: int, device: str) -> Linear:
    codes = torch.randint(256, (outputs, depth // 2), dtype=torch.uint8, device=device)
    weights = torch.ops.aten._convert_weight_to_int4pack(codes, _INNER_TILES)
    scales = torch.zeros(depth // _GROUP, outputs, 2, dtype=torch.bfloat16, device=device)
    scales[..., 0] = depth**-0.5 / 4
    return lambda x: torch.ops.aten._weight_int4pack_mm(x, weights, _GROUP, scales)


def _llama(
    config: dict[str, Any], linear: Callable[[int, int, str], Linear], context: int, device: str
) -> Callable[[Tensor, Tensor], Tensor]:
    """Return a function from tokens and their positions to the next token.

    It takes either a whole context or one token.
    """
    width, inner, vocabulary = (
        config["hidden_size"],
        config["intermediate_size"],
        config["vocab_size"],
    )
    heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
    size, floats = width // heads, {"dtype": torch.bfloat16, "device": device}
    shapes = (
        ((heads + 2 * kv_heads) * size, width),
        (width, width),
        (2 * inner, width),
        (width, inner),
    )
    layers = [
        (
            [linear(*shape, device) for shape in shapes],
            torch.zeros(2, 1, kv_heads, context, size, **floats),
        )
        for _ in range(config["num_hidden_layers"])
    ]
    table, head = torch.randn(vocabulary, width, **floats), linear(vocabulary, width, device)
    gain, places = torch.ones(width, **floats), torch.arange(context, device=device)
    angles = places[:, None] * config["rope_theta"] ** -torch.arange(0, 1, 2 / size, device=device)
    cosines = torch.cat([angles.cos()] * 2, 1).bfloat16()
    sines = torch.cat([-angles.sin(), angles.sin()], 1).bfloat16()

    def norm(x: Tensor) -> Tensor:
        return functional.rms_norm(x, (width,), gain, config["rms_norm_eps"])

    @torch.no_grad()
    def step(tokens: Tensor, positions: Tensor) -> Tensor:
        x, cos, sin = table[tokens], cosines[positions], sines[positions]
        seen = (
            {"is_causal": True} if len(tokens) > 1 else {"attn_mask": (places <= positions)[None]}
        )
        for (qkv, output, gate_up, down), (keys, values) in layers:
            by_head = qkv(norm(x)).view(1, len(tokens), -1, size).transpose(1, 2)
            qk, v = by_head.split([heads + kv_heads, kv_heads], 1)
            q, k = (qk * cos + qk.roll(size // 2, 3) * sin).split([heads, kv_heads], 1)
            keys.index_copy_(2, positions, k)
            values.index_copy_(2, positions, v)
            mixed = functional.scaled_dot_product_attention(
                q, keys, values, enable_gqa=True, **seen
            )
            x = x + output(mixed.transpose(1, 2).reshape(len(tokens), width))
            gate, up = gate_up(norm(x)).chunk(2, 1)
            x = x + down(functional.silu(gate) * up)
        return head(norm(x[-1:])).argmax(1)

    return step


def _median_seconds(run: Callable[[], object], repetitions: int) -> float:
    seconds = []
    for _ in range(1 + repetitions):
        start = time.perf_counter()
        run()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[1:])
