"""Tiny models of many architectures, and for each the places where inflated weights make float16 overflow."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

from tests.repair.models import VOCABULARY, inflate, token_batches, transformer

BATCHES = 4


@dataclass(frozen=True)
class Architecture:
    """`places` maps a name to a factor and the endings of the modules that it multiplies."""

    model: Callable[[], nn.Module]
    batches: Callable[[], list]
    places: dict[str, tuple]

    def inflated(self, place):
        """The model, the batches to give to `fix`, and one more to judge its plan on."""
        torch.manual_seed(0)
        model = inflate(self.model().eval(), *self.places[place])
        *batches, unseen = self.batches()
        return model, batches, unseen


def text():
    return token_batches(BATCHES)


def images():
    return [{"pixel_values": torch.randn(2, 3, 16, 16), "labels": torch.randint(0, 5, (2,))} for _ in range(BATCHES)]


def speech():
    return [{"input_features": torch.randn(2, 8, 24), "labels": batch["labels"]} for batch in text()]


def noisy_images():
    return [(torch.randn(2, 3, 8, 8), torch.rand(2, 1), torch.randn(2, 3, 8, 8)) for _ in range(BATCHES)]


class Stage(nn.Module):
    def __init__(self, channels, width):
        super().__init__()
        self.norm, self.first = nn.GroupNorm(4, channels), nn.Conv2d(channels, width, 3, padding=1)
        self.time, self.second = nn.Linear(1, width), nn.Conv2d(width, width, 3, padding=1)
        self.shortcut = nn.Conv2d(channels, width, 1)

    def forward(self, x, time):
        inner = self.first(F.silu(self.norm(x))) + self.time(time)[:, :, None, None]
        return self.shortcut(x) + self.second(F.silu(inner))


class UNet(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.stem = nn.Conv2d(3, width, 3, padding=1)
        self.down = nn.ModuleList([Stage(width, width), Stage(width, width)])
        self.grow = nn.ConvTranspose2d(width, width, 2, stride=2)
        self.up = nn.ModuleList([Stage(2 * width, width), Stage(2 * width, width)])
        self.norm, self.head = nn.GroupNorm(4, width), nn.Conv2d(width, 3, 1)

    def forward(self, x, time, noise):
        x, skips = self.stem(x), []
        for stage in self.down:
            skips.append(x := stage(x, time))
            x = F.avg_pool2d(x, 2)
        x = self.up[0](torch.cat([self.grow(x), skips.pop()], 1), time)
        x = self.up[1](torch.cat([F.interpolate(x, scale_factor=2), skips.pop()], 1), time)
        guess = self.head(F.silu(self.norm(x)))
        return {"loss": F.mse_loss(guess.float(), noise.float()), "sample": guess}


class Recurrent(nn.Module):
    def __init__(self, width=16):
        super().__init__()
        self.embed, self.lstm = nn.Embedding(VOCABULARY, width), nn.LSTM(width, width, batch_first=True)
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, VOCABULARY)

    def forward(self, input_ids, attention_mask, labels):
        x, _ = self.lstm(self.embed(input_ids))
        logits = self.head(self.norm(x + self.down(self.up(x).relu())))
        return {"loss": F.cross_entropy(logits.float().flatten(0, 1), labels.flatten()), "logits": logits}


def resnet():
    import transformers

    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], num_labels=5)
    return transformers.ResNetForImageClassification(config)


def _decoder(family, places=(), **settings):
    usual = {
        "feed-forward": (1e4, "up_proj", "down_proj"),
        "gate": (3e3, "gate_proj", "up_proj"),
        "values": (1e4, "v_proj", "o_proj"),
        "scores": (3e3, "1.self_attn.q_proj", "1.self_attn.k_proj"),
    }
    settings = {"num_key_value_heads": 2, "attn_implementation": "eager"} | settings
    return Architecture(
        partial(transformer, family, **settings),
        text,
        {name: place for name, place in (usual | dict(places)).items() if place},
    )


_TWO_STACKS = {
    "d_model": 32,
    **dict.fromkeys(("encoder_layers", "decoder_layers"), 1),
    **dict.fromkeys(("encoder_attention_heads", "decoder_attention_heads"), 4),
    **dict.fromkeys(("encoder_ffn_dim", "decoder_ffn_dim"), 64),
    "decoder_start_token_id": 1,
    "attn_implementation": "eager",
}
_PLAIN = {
    "feed-forward": (1e4, "fc1", "fc2"),
    "values": (1e4, "v_proj", "out_proj"),
    "scores": (3e3, "encoder_attn.q_proj", "encoder_attn.k_proj"),
}
_FUSED = {
    "feed-forward": (1e4, "dense_h_to_4h", "dense_4h_to_h"),
    "attention": (5e3, "1.attention.query_key_value", "1.self_attention.query_key_value", "attention.dense"),
}
_EXPERTS = {"feed-forward": (2e3, "experts"), "gate": (4e5, "mlp.gate")}

ARCHITECTURES = {
    "qwen3": _decoder("qwen3", {"scores": (400, "1.self_attn.q_norm", "1.self_attn.k_norm")}, head_dim=8),
    "gemma2": _decoder("gemma2", {"scores": None}, head_dim=8),  # soft-capping makes that overflow harmless
    "gemma3": _decoder("gemma3_text", {"scores": (5e5, "q_proj", "k_proj")}, head_dim=8),
    "olmo2": _decoder(
        "olmo2",
        {
            "values": (3e4, "v_proj", "o_proj"),
            "scores": (400, "1.self_attn.q_norm", "1.self_attn.k_norm"),
            "gate": (3e3, "mlp"),
        },
    ),
    "mixtral": _decoder("mixtral", _EXPERTS, num_local_experts=4),
    "qwen2_moe": _decoder(
        "qwen2_moe",
        {"feed-forward": (2e3, "experts", "shared_expert")},
        num_experts=4,
        num_experts_per_tok=2,
        moe_intermediate_size=32,
        shared_expert_intermediate_size=32,
    ),
    "phi": Architecture(
        partial(transformer, "phi"), text, {"feed-forward": _PLAIN["feed-forward"], "values": (1e4, "v_proj", "dense")}
    ),
    "falcon": Architecture(partial(transformer, "falcon"), text, _FUSED),
    "gpt_neox": Architecture(partial(transformer, "gpt_neox"), text, _FUSED),
    "gpt2": Architecture(
        partial(transformer, "gpt2", attn_implementation="eager"),
        text,
        {"feed-forward": (1e4, "mlp"), "attention": (5e3, "1.attn")},
    ),
    "mamba": Architecture(
        partial(transformer, "mamba", state_size=4),
        text,
        {"projections": (300, "in_proj", "out_proj"), "convolution": (1e3, "conv1d", "out_proj")},
    ),
    "bart": Architecture(partial(transformer, "bart", "Seq2SeqLM", **_TWO_STACKS), text, _PLAIN),
    "whisper": Architecture(
        partial(transformer, "whisper", "SpeechSeq2Seq", num_mel_bins=8, max_source_positions=12, **_TWO_STACKS),
        speech,
        _PLAIN | {"stem": (5e3, "conv1", "conv2")},
    ),
    "modernbert": Architecture(
        partial(transformer, "modernbert", "MaskedLM", cls_token_id=1, sep_token_id=2, attn_implementation="eager"),
        text,
        {"feed-forward": (1e3, "mlp"), "attention": (1e4, "1.attn")},
    ),
    "deberta_v2": Architecture(
        partial(transformer, "deberta-v2", "MaskedLM", relative_attention=True, pos_att_type=["p2c", "c2p"]),
        text,
        {"feed-forward": (1e4, "intermediate.dense", "0.output.dense"), "scores": (5e3, "query_proj", "key_proj")},
    ),
    "vit": Architecture(
        partial(transformer, "vit", "ImageClassification", image_size=16, patch_size=4, num_labels=5),
        images,
        {"feed-forward": (1e4, "mlp"), "patches": (3e5, "patch_embeddings")},
    ),
    "convnext": Architecture(
        partial(
            transformer,
            "convnext",
            "ImageClassification",
            hidden_sizes=[8, 16],
            depths=[1, 1],
            num_stages=2,
            num_labels=5,
        ),
        images,
        {"feed-forward": (3e4, "pwconv1", "pwconv2")},
    ),
    "resnet": Architecture(resnet, images, {"convolutions": (12, "convolution")}),
    "unet": Architecture(
        UNet, noisy_images, {"stages": (1e3, "first", "second"), "one skip": (2e3, "down.0.first", "down.0.second")}
    ),
    "lstm": Architecture(Recurrent, text, {"feed-forward": (3e3, "up", "down")}),
}
