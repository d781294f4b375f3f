"""Small models whose weights are inflated until they overflow float16."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import nn

VOCABULARY = 96


def inflate(model, factor, *endings):
    """Multiply the parameters of each module whose name ends in one of `endings`."""
    chosen = [module for name, module in model.named_modules() if name.endswith(endings)]
    assert chosen, endings
    with torch.no_grad():
        for module in chosen:
            for weight in module.parameters():
                weight.mul_(factor)
    return model


def token_batches(count=3, seed=0, labels=True):
    generator = torch.Generator().manual_seed(seed)
    batches = []
    for _ in range(count):
        tokens = torch.randint(3, VOCABULARY, (2, 12), generator=generator)
        mask = torch.ones_like(tokens)
        mask[1, 9:] = 0
        batches.append({"input_ids": tokens, "attention_mask": mask, **({"labels": tokens} if labels else {})})
    return batches


def transformer(family, head="CausalLM", **settings):
    """A two-layer Transformers model with random weights and biases."""
    import transformers

    torch.manual_seed(0)
    sizes = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    if family in ("t5", "mt5"):
        sizes |= {"d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 2, "num_heads": 4, "decoder_start_token_id": 0}
        del sizes["bos_token_id"]
    elif family == "gpt_neo":
        sizes |= {"hidden_size": 32, "num_layers": 2, "num_heads": 4, "attention_types": [[["global", "local"], 1]]}
    else:
        sizes |= {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 64}
    config = transformers.AutoConfig.for_model(family, **(sizes | settings))
    model = getattr(transformers, f"AutoModelFor{head}").from_config(config)
    for name, weight in model.named_parameters():
        if name.endswith("bias"):
            nn.init.normal_(weight, std=0.01)
    return model.eval()


def mt5():
    return inflate(transformer("mt5", "Seq2SeqLM"), 300, "wi_1", "wo"), token_batches()


def llama():
    model = transformer("llama", num_key_value_heads=2)
    return inflate(model, 1e4, "up_proj", "down_proj"), token_batches()


def gemma():
    model = transformer("gemma", num_key_value_heads=2, head_dim=8)
    return inflate(model, 1e4, "up_proj", "down_proj"), token_batches()


def gpt_neo():
    return inflate(transformer("gpt_neo"), 3e3, "c_fc", "c_proj"), token_batches()


def bert():
    return inflate(transformer("bert", "MaskedLM"), 3e3, "intermediate.dense", "0.output.dense"), token_batches()


def sharp_attention():
    """One layer's attention scores overflow, and a softmax pins them."""
    model = transformer("llama", num_key_value_heads=2, attn_implementation="eager")
    return inflate(model, 3e3, "1.self_attn.q_proj", "1.self_attn.k_proj"), token_batches(labels=False)


class ConvBlock(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = nn.GroupNorm(4, width)
        self.first = nn.Conv2d(width, width, 3, padding=1)
        self.second = nn.Conv2d(width, width, 3, padding=1)

    def forward(self, x):
        return x + self.second(F.silu(self.first(self.norm(x))))


class ConvNet(nn.Module):
    def __init__(self, width=16):
        super().__init__()
        self.stem = nn.Conv2d(3, width, 3, padding=1)
        self.blocks = nn.Sequential(ConvBlock(width), nn.MaxPool2d(2), ConvBlock(width))
        self.norm = nn.GroupNorm(4, width)
        self.head = nn.Linear(width, 5)

    def forward(self, images, labels):
        logits = self.head(F.silu(self.norm(self.blocks(self.stem(images)))).mean((2, 3)))
        return {"loss": F.cross_entropy(logits.float(), labels), "logits": logits}


def conv_net():
    torch.manual_seed(0)
    batches = [(torch.randn(4, 3, 8, 8), torch.randint(0, 5, (4,))) for _ in range(3)]
    return inflate(ConvNet(), 1e3, "first", "second"), batches


class FeedForward(nn.Module):
    def __init__(self, width, norm):
        super().__init__()
        self.norm = norm(width)
        self.up = nn.Linear(width, 2 * width)
        self.down = nn.Linear(2 * width, width)

    def forward(self, x):
        return x + self.down(F.gelu(self.up(self.norm(x))))


class Tagger(nn.Module):
    def __init__(self, width=16, depth=2, norm=nn.LayerNorm):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, width)
        self.blocks = nn.ModuleList(FeedForward(width, norm) for _ in range(depth))
        self.norm = norm(width)
        self.head = nn.Linear(width, VOCABULARY)

    def body(self, x):
        for block in self.blocks:
            x = block(x)
        return x

    def forward(self, tokens):
        logits = self.head(self.norm(self.body(self.embed(tokens))))
        return {"loss": F.cross_entropy(logits.float().flatten(0, 1), tokens.flatten()), "logits": logits}


def healthy(kind=Tagger, **settings):
    torch.manual_seed(0)
    return kind(**settings), [batch["input_ids"] for batch in token_batches()]


def tagger(kind=Tagger, **settings):
    model, batches = healthy(kind, **settings)
    return inflate(model, 1e3, "up", "down"), batches


FAMILIES = [mt5, llama, gemma, gpt_neo, bert, conv_net]
