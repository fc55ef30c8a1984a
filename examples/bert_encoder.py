"""BERT with a classification head in Flax NNX, which continues a Hugging Face Trainer run.

    model = nnx.eval_shape(lambda: Classifier(Config.read(folder), nnx.Rngs(0)))
    run = bridges.load(folder, like=model, rename=flax_name)
    optimizer = run.nnx_optimizer(model)
    loss = train_step(model, optimizer, batch)

It computes the same as `BertForSequenceClassification` with dropout off, for all-MiniLM-L6-v2 or
any other BERT.
"""

import dataclasses
import json
import pathlib
import re

import jax
import jax.numpy as jnp
import optax
from flax import nnx

_RENAMES = {
    r"^bert\.": "",
    r"_embeddings\.": ".",
    r"^embeddings\.LayerNorm": "embeddings.norm",
    r"^encoder\.layer": "blocks",
    r"attention\.self": "attention",
    r"attention\.output\.dense": "attention.out",
    r"attention\.output\.LayerNorm": "attention_norm",
    r"intermediate\.dense": "widen",
    r"output\.dense": "narrow",
    r"output\.LayerNorm": "norm",
    r"pooler\.dense": "pooler",
}


def flax_name(name):
    """This model's name for a transformers weight. The bridge converts the layouts itself."""
    for pattern, replacement in _RENAMES.items():
        name = re.sub(pattern, replacement, name)
    return name


@dataclasses.dataclass(frozen=True)
class Config:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    max_position_embeddings: int
    type_vocab_size: int
    layer_norm_eps: float
    pad_token_id: int
    num_labels: int

    @classmethod
    def read(cls, folder):
        """The sizes in a folder's config.json."""
        saved = json.loads((pathlib.Path(folder) / "config.json").read_text())
        saved["num_labels"] = len(saved["id2label"]) if "id2label" in saved else 2
        return cls(**{field.name: saved[field.name] for field in dataclasses.fields(cls)})


def _norm(config, rngs):
    return nnx.LayerNorm(config.hidden_size, epsilon=config.layer_norm_eps, rngs=rngs)


class Embeddings(nnx.Module):
    def __init__(self, config, rngs):
        self.word = nnx.Embed(config.vocab_size, config.hidden_size, rngs=rngs)
        self.position = nnx.Embed(config.max_position_embeddings, config.hidden_size, rngs=rngs)
        self.token_type = nnx.Embed(config.type_vocab_size, config.hidden_size, rngs=rngs)
        self.norm = _norm(config, rngs)
        self.padding = config.pad_token_id

    def __call__(self, tokens, token_types):
        words = self.word(tokens)
        # torch's padding_idx: that row gets no gradient.
        words = jnp.where(tokens[..., None] == self.padding, jax.lax.stop_gradient(words), words)
        positions = self.position(jnp.arange(tokens.shape[-1]))
        return self.norm(words + self.token_type(token_types) + positions)


class Block(nnx.Module):
    def __init__(self, config, rngs):
        width, heads = config.hidden_size, config.num_attention_heads
        self.attention = nnx.MultiHeadAttention(heads, width, decode=False, rngs=rngs)
        self.attention_norm = _norm(config, rngs)
        self.widen = nnx.Linear(width, config.intermediate_size, rngs=rngs)
        self.narrow = nnx.Linear(config.intermediate_size, width, rngs=rngs)
        self.norm = _norm(config, rngs)

    def __call__(self, x, mask):
        x = self.attention_norm(x + self.attention(x, mask=mask))
        return self.norm(x + self.narrow(nnx.gelu(self.widen(x), approximate=False)))


class Classifier(nnx.Module):
    def __init__(self, config, rngs):
        self.embeddings = Embeddings(config, rngs)
        self.blocks = nnx.data([Block(config, rngs) for _ in range(config.num_hidden_layers)])
        self.pooler = nnx.Linear(config.hidden_size, config.hidden_size, rngs=rngs)
        self.classifier = nnx.Linear(config.hidden_size, config.num_labels, rngs=rngs)

    def __call__(self, input_ids, attention_mask, token_type_ids):
        x = self.embeddings(input_ids, token_type_ids)
        for block in self.blocks:
            x = block(x, attention_mask[:, None, None, :] > 0)
        return self.classifier(jnp.tanh(self.pooler(x[:, 0])))


@nnx.jit(donate_argnums=(0, 1))
def train_step(model, optimizer, batch):
    """One update on a batch from transformers' tokenizer, with `labels`. Returns the loss."""

    def loss(model):
        logits = model(batch["input_ids"], batch["attention_mask"], batch["token_type_ids"])
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch["labels"]).mean()

    value, grads = nnx.value_and_grad(loss)(model)
    optimizer.update(model, grads)
    return value
