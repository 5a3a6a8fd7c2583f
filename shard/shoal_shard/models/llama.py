"""Llama."""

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
)
from shoal_shard.models.rotary import rotary_table


class LlamaLayer:
    def __init__(self, parts: Parts, name: str, rotary: Tensor) -> None:
        config = parts.config
        hidden, inner, size = config.hidden_size, config.intermediate_size, config.head_dim
        heads = Heads(parts, config.num_attention_heads, config.num_key_value_heads, size)
        queries, keys = config.num_attention_heads * size, config.num_key_value_heads * size

        bias = config.attention_bias
        qkv = [
            (Stored(f"{name}.self_attn.q_proj", queries, hidden, bias), heads.query_columns),
            (Stored(f"{name}.self_attn.k_proj", keys, hidden, bias), heads.kv_columns),
            (Stored(f"{name}.self_attn.v_proj", keys, hidden, bias), heads.kv_columns),
        ]
        out = Stored(f"{name}.self_attn.o_proj", hidden, queries, bias)
        self.attention = SelfAttention(parts, heads, qkv, out, rotary=rotary)

        up = [
            Stored(f"{name}.mlp.{x}_proj", inner, hidden, config.mlp_bias) for x in ("gate", "up")
        ]
        down = Stored(f"{name}.mlp.down_proj", hidden, inner, config.mlp_bias)
        self.mlp = FeedForward(parts, up, down, config.hidden_act)

        epsilon = config.rms_norm_eps
        self.attention_norm = load_norm(parts, f"{name}.input_layernorm", hidden, epsilon)
        self.mlp_norm = load_norm(parts, f"{name}.post_attention_layernorm", hidden, epsilon)


class Llama(Model):
    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        config, rotary = parts.config, rotary_table(parts, parts.config.head_dim)
        self.layers = [
            LlamaLayer(parts, f"model.layers.{index}", rotary)
            for index in range(config.num_hidden_layers)
        ]
        self.norm = load_norm(parts, "model.norm", config.hidden_size, config.rms_norm_eps)
        self.embedding = self.head = Vocabulary(parts, "model.embed_tokens", config.hidden_size)
        if not config.tie_word_embeddings:
            self.head = Vocabulary(parts, "lm_head", config.hidden_size)

    def forward(self, batch: Batch) -> Tensor:
        add_norm = self.backend.add_norm
        x, residual = self.embedding.embed(batch.token_ids), None
        for layer in self.layers:
            x, residual = add_norm(x, residual, layer.attention_norm)
            x, residual = add_norm(layer.attention(x, batch), residual, layer.mlp_norm)
            x = layer.mlp(x)
        return add_norm(x, residual, self.norm)[0]

    def logits(self, hidden: Tensor) -> Tensor:
        return self.head.logits(hidden)
