"""A DINOv2 encoder with random weights, as deep as the real one and a few numbers wide."""

import torch
from transformers import Dinov2Config, Dinov2Model


def make_encoder(folder):
    config = Dinov2Config(hidden_size=8, num_hidden_layers=12, num_attention_heads=1, patch_size=56, image_size=224)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        Dinov2Model(config).save_pretrained(folder)
    return str(folder)
