"""GPT-2."""

from torch import Tensor

from shoal_shard.batch import Batch
from shoal_shard.models.base import Model, Parts
from shoal_shard.models.layers import (
    FeedForward,
    Heads,
    SelfAttention,
    Stored,
    Vocabulary,
    load_norm,
    scaled,
)


class GPT2Layer:
    def __init__(self, parts: Parts, name: str, index: int) -> None:
        config = parts.config
        hidden, inner = config.n_embd, config.n_inner or 4 * config.n_embd
        heads = Heads(parts, config.n_head, config.n_head, hidden // config.n_head)

        def stored(suffix: str, outputs: int, inputs: int) -> Stored:
            return Stored(f"{name}.{suffix}", outputs, inputs, bias=True, transposed=True)

        fused = stored("attn.c_attn", 3 * hidden, hidden)
        qkv = [(fused, scaled(heads.query, heads.size, third * hidden)) for third in range(3)]
        scale = heads.size**-0.5 if config.scale_attn_weights else 1.0
        if config.scale_attn_by_inverse_layer_idx:
            scale /= index + 1
        out = stored("attn.c_proj", hidden, hidden)
        self.attention = SelfAttention(parts, heads, qkv, out, scale=scale)

        up, down = stored("mlp.c_fc", inner, hidden), stored("mlp.c_proj", hidden, inner)
        self.mlp = FeedForward(parts, [up], down, config.activation_function)

        epsilon = config.layer_norm_epsilon
        self.attention_norm = load_norm(parts, f"{name}.ln_1", hidden, epsilon, centered=True)
        self.mlp_norm = load_norm(parts, f"{name}.ln_2", hidden, epsilon, centered=True)


class GPT2(Model):
    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        config, hidden = parts.config, parts.config.n_embd
        root = "transformer." if "transformer.wte.weight" in parts.checkpoint else ""
        self.layers = [GPT2Layer(parts, f"{root}h.{i}", i) for i in range(config.n_layer)]
        epsilon = config.layer_norm_epsilon
        self.norm = load_norm(parts, f"{root}ln_f", hidden, epsilon, centered=True)
        positions = parts.checkpoint.read(f"{root}wpe.weight", (config.n_positions, hidden))
        self.positions = parts.backend.matrix(positions, None, exact=True)
        self.embedding = self.head = Vocabulary(parts, f"{root}wte", hidden)
        if not config.tie_word_embeddings:
            self.head = Vocabulary(parts, "lm_head", hidden)

    def forward(self, batch: Batch) -> Tensor:
        add_norm = self.backend.add_norm
        x = self.embedding.embed(batch.token_ids)
        residual = self.backend.embed(batch.positions, self.positions)
        for layer in self.layers:
            x, residual = add_norm(x, residual, layer.attention_norm)
            x, residual = add_norm(layer.attention(x, batch), residual, layer.mlp_norm)
            x = layer.mlp(x)
        return add_norm(x, residual, self.norm)[0]

    def logits(self, hidden: Tensor) -> Tensor:
        return self.head.logits(hidden)
