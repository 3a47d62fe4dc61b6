"""The encoder of SigLIP and SigLIP 2, which several image towers use."""

from lmcast.ir.ops import Add, Embed
from lmcast.ir.tensor import Tensor
from lmcast.nn.config import ACTIVATIONS
from lmcast.nn.tower import Tower
from lmcast.nn.vision_config import Encoder


def siglip_on_tile(net: Tower, config: Encoder, name: str, patches: int) -> Tensor:
    """Embed a tile of so many patches, each at its entry of the input `places`, and encode it."""
    module = f"{name}.embeddings"
    x = net.convolve_patches(f"{module}.patch_embedding", config.patch_size, config.hidden_size)
    x = Add()(x, net.weights.take(f"{module}.patch_embedding.bias", x.width))
    table = net.weights.take(f"{module}.position_embedding.weight", patches, x.width)
    return siglip(net, config, name, Add()(x, Embed()(table, net.column("places"))))


def siglip(net: Tower, config: Encoder, name: str, x: Tensor) -> Tensor:
    """Apply the layers and the final norm of the encoder `name` to embedded patches."""
    eps, activation = config.layer_norm_eps, ACTIVATIONS[config.hidden_act]
    for index in range(config.num_hidden_layers):
        layer = f"{name}.encoder.layers.{index}"
        h = net.layer_norm(f"{layer}.layer_norm1", x, eps)
        q, k, v = net.qkv(f"{layer}.self_attn", h, config.heads, bias=True)
        h = net.attend(layer, q, k, v)
        x = Add()(x, net.linear(f"{layer}.self_attn.out_proj", h, x.width, bias=True))
        h = net.layer_norm(f"{layer}.layer_norm2", x, eps)
        x = Add()(x, net.mlp(f"{layer}.mlp", h, config.intermediate_size, activation))
    return net.layer_norm(f"{name}.post_layernorm", x, eps)
