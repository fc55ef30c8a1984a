"""Llama in Flax NNX, in the style of TPU codebases: the layers are stacked and run in a scan.

The names are those of transformers' `LlamaForCausalLM`, except that the gate and up projections
share one kernel. `bridges.load(folder, like=model, join=JOIN)` loads a checkpoint into it.
"""

import functools

import jax
import jax.numpy as jnp
import optax
from flax import nnx

JOIN = {"gate_up": ("gate_proj", "up_proj")}
IGNORED = -100  # The label of a token that is not predicted.

Linear = functools.partial(nnx.Linear, use_bias=False)


def rotate(x, theta):
    """Applies rotary position embeddings to an array of (batch, position, head, feature)."""
    size = x.shape[-1]
    angles = jnp.arange(x.shape[1])[:, None, None] / theta ** (jnp.arange(0, size, 2) / size)
    (first, second), cos, sin = jnp.split(x, 2, -1), jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)


class Attention(nnx.Module):
    def __init__(self, config, rngs):
        width, self.size = config.hidden_size, config.head_dim
        self.theta = float(config.rope_parameters["rope_theta"])
        self.q_proj = Linear(width, config.num_attention_heads * self.size, rngs=rngs)
        self.k_proj = Linear(width, config.num_key_value_heads * self.size, rngs=rngs)
        self.v_proj = Linear(width, config.num_key_value_heads * self.size, rngs=rngs)
        self.o_proj = Linear(config.num_attention_heads * self.size, width, rngs=rngs)

    def __call__(self, x):
        """Padding is on the right, so the causal mask hides it."""
        projections = self.q_proj, self.k_proj, self.v_proj
        q, k, v = (each(x).reshape(*x.shape[:2], -1, self.size) for each in projections)
        q, k = rotate(q, self.theta), rotate(k, self.theta)
        heads = jax.nn.dot_product_attention(q, k, v, is_causal=True)
        return self.o_proj(heads.reshape(*x.shape[:2], -1))


class Mlp(nnx.Module):
    def __init__(self, config, rngs):
        self.gate_up = Linear(config.hidden_size, 2 * config.intermediate_size, rngs=rngs)
        self.down_proj = Linear(config.intermediate_size, config.hidden_size, rngs=rngs)

    def __call__(self, x):
        gate, up = jnp.split(self.gate_up(x), 2, -1)
        return self.down_proj(nnx.silu(gate) * up)


def norm(config, rngs):
    return nnx.RMSNorm(config.hidden_size, epsilon=config.rms_norm_eps, rngs=rngs)


class Layer(nnx.Module):
    def __init__(self, config, rngs):
        self.input_layernorm, self.self_attn = norm(config, rngs), Attention(config, rngs)
        self.post_attention_layernorm, self.mlp = norm(config, rngs), Mlp(config, rngs)

    def __call__(self, x):
        x += self.self_attn(self.input_layernorm(x))
        return x + self.mlp(self.post_attention_layernorm(x))


class Decoder(nnx.Module):
    def __init__(self, config, rngs):
        self.embed_tokens = nnx.Embed(config.vocab_size, config.hidden_size, rngs=rngs)
        keys = jax.random.split(rngs.params(), config.num_hidden_layers)
        self.layers = nnx.vmap(lambda key: Layer(config, nnx.Rngs(key)))(keys)
        self.norm, self.padding = norm(config, rngs), config.pad_token_id

    def __call__(self, ids):
        x = self.embed_tokens(ids)
        if self.padding is not None:  # torch's padding_idx: looking up this row does not train it.
            x = jnp.where((ids == self.padding)[..., None], jax.lax.stop_gradient(x), x)
        through = nnx.scan(lambda x, layer: layer(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
        return self.norm(through(x, self.layers))


class Llama(nnx.Module):
    """From token ids to logits. `config` is a `transformers.LlamaConfig` with tied embeddings."""

    def __init__(self, config, rngs):
        if config.rope_parameters["rope_type"] != "default":
            raise ValueError("This Llama has only plain rotary positions. Add yours to rotate().")
        self.model = Decoder(config, rngs)

    def __call__(self, ids):
        return self.model.embed_tokens.attend(self.model(ids))


def next_token_loss(model, batch):
    """The mean cross-entropy over the tokens that have a label."""
    logits, labels = model(batch["input_ids"])[:, :-1], batch["labels"][:, 1:]
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, jnp.maximum(labels, 0))
    return losses.mean(where=labels != IGNORED)
