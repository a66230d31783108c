"""A checkpoint that mlx-lm quantizes on the spot, laid out like those in tests/checkpoints."""

import mlx.core as mx
from mlx_lm import utils

from support.models import IDS, float_model, write_model


def write_mlx_checkpoint(parent, **options):
    parent.mkdir(exist_ok=True)
    config, weights = float_model("llama")
    folder = write_model(parent / "model", config | {"rope_theta": 10000.0}, weights)
    model, config = utils.quantize_model(*utils.load_model(folder), 32, 4, **options)
    utils.save_model(folder, model)
    utils.save_config(config, folder / "config.json")
    expected = {"input_ids": mx.array(IDS), "logits": model(mx.array([IDS]))[0]}
    mx.save_safetensors(parent / "expected.safetensors", expected)
    return parent
