"""`accelerate` on small models of timm and diffusers."""

import pytest
import torch
from torch import nn

import tilewright as tw


def from_timm(name, **options):
    model = pytest.importorskip("timm").create_model(name, num_classes=16, **options)
    images = torch.randn(2, 3, 64, 64)
    return model, lambda: model(images)


def autoencoder():
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
    model = pytest.importorskip("diffusers").AutoencoderKL(block_out_channels=(32, 64), **blocks)
    images = torch.randn(1, 3, 16, 16)
    return model, lambda: model(images).sample


def unet():
    model = pytest.importorskip("diffusers").UNet2DConditionModel(
        block_out_channels=(32, 64),
        layers_per_block=1,
        cross_attention_dim=32,
        down_block_types=["CrossAttnDownBlock2D", "DownBlock2D"],
        up_block_types=["UpBlock2D", "CrossAttnUpBlock2D"],
    )
    latents, text = torch.randn(1, 4, 8, 8), torch.randn(1, 5, 32)
    return model, lambda: model(latents, 10, text).sample


def flux():
    model = pytest.importorskip("diffusers").FluxTransformer2DModel(
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=16,
        num_attention_heads=2,
        joint_attention_dim=32,
        pooled_projection_dim=32,
        axes_dims_rope=(4, 4, 8),
    )
    inputs = torch.randn(1, 9, 64), torch.randn(1, 5, 32), torch.randn(1, 32), torch.ones(1)
    places = torch.randn(9, 3), torch.zeros(5, 3)
    return model, lambda: model(*inputs, *places).sample


MODELS = {
    "resnet": lambda: from_timm("resnet10t"),
    "convnext": lambda: from_timm("convnext_atto", ls_init_value=0.5),
    "vit": lambda: from_timm("vit_tiny_patch16_224", img_size=64, depth=2),
    "autoencoder": autoencoder,
    "unet": unet,
    "flux": flux,
}


@torch.no_grad()
@pytest.mark.parametrize(("weights", "tolerance"), [(None, 1e-4), ("int8", 0.03), ("nvfp4", 0.3)])
@pytest.mark.parametrize("name", MODELS)
def test_every_layer_is_replaced_and_the_result_stays(device, name, weights, tolerance):
    with torch.device(device):
        model, run = MODELS[name]()
    model.eval()
    expected = run()
    tw.accelerate(model.cpu(), weights, verbose=False).to(device)
    assert not [layer for layer in model.modules() if type(layer) in (nn.Linear, nn.Conv2d)]
    assert (run() - expected).norm() < tolerance * expected.norm()
