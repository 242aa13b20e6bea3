"""diffusers' autoencoders, with their layers swapped and with their blocks fused."""

import copy
import pickle

import pytest
import safetensors.torch
import torch
from helpers import BF16
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import tilewright as tw

diffusers = pytest.importorskip("diffusers")


def image_model(**options):
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 3, "up_block_types": ["UpDecoderBlock2D"] * 3}
    return diffusers.AutoencoderKL(
        block_out_channels=(16, 32, 32), norm_num_groups=4, sample_size=16, **blocks, **options
    )


def wan_2_2():
    sizes = {"base_dim": 8, "decoder_base_dim": 16, "in_channels": 12, "out_channels": 12, "patch_size": 2}
    return diffusers.AutoencoderKLWan(is_residual=True, num_res_blocks=1, **sizes)


# These are each model and the shape of its latents.
MODELS = {
    "image": (image_model, (2, 4, 6, 7)),
    "wan": (lambda: diffusers.AutoencoderKLWan(base_dim=8, num_res_blocks=1), (2, 16, 3, 3, 4)),
    "wan_2_2": (wan_2_2, (1, 16, 3, 2, 3)),
    "qwen_image": (lambda: diffusers.AutoencoderKLQwenImage(base_dim=8, num_res_blocks=1), (1, 16, 1, 3, 4)),
}


@pytest.fixture(autouse=True)
def _without_gradients():
    with torch.no_grad():
        yield


def build(name, device="cpu"):
    make, shape = MODELS[name]
    model = make().eval()
    for parameter in model.parameters():
        if parameter.numel() == len(parameter):  # Norms start as ones and zeros, which would hide a fault.
            parameter.add_(0.2 * torch.randn_like(parameter))
    return model.to(device), torch.randn(shape, device=device)


def fused(model, fuse=True):
    return tw.accelerate(copy.deepcopy(model), verbose=False, fuse=fuse)


def distance(found, expected):
    assert found.shape == expected.shape
    return ((found.double() - expected).norm() / expected.norm()).item()


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.names.append(function.name().partition(".")[0])
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("fuse", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_decoding_and_encoding_give_the_stock_results(name, fuse):
    stock, latents = build(name)
    model, expected = fused(stock, fuse), stock.decode(latents).sample
    found = model.decode(latents).sample
    assert distance(found, expected) < 2e-5
    assert found.is_contiguous() or not expected.is_contiguous()
    assert distance(model.encode(expected).latent_dist.mean, stock.encode(expected).latent_dist.mean) < 2e-5
    assert not [layer for layer in model.modules() if type(layer) in (nn.Conv2d, nn.Conv3d, nn.GroupNorm)]


@pytest.mark.parametrize("name", MODELS)
def test_bf16_is_as_close_to_fp32_as_stock_bf16_is(device, name):
    exact, latents = build(name, device)
    stock, latents = copy.deepcopy(exact).to(BF16), latents.to(BF16)
    expected = exact.to(BF16).float().decode(latents.float()).sample
    assert distance(fused(stock).decode(latents).sample, expected) <= distance(stock.decode(latents).sample, expected)


@pytest.mark.parametrize("name", ["image", "wan", "qwen_image"])
def test_a_fused_decoder_leaves_pytorch_no_norm_activation_or_convolution(name):
    stock, latents = build(name)
    model = fused(stock)
    with Calls() as calls:
        model.decode(latents)
    left = [name for name in calls.names if name.startswith("aten::")]
    assert not [name for name in left if any(word in name for word in ("norm", "silu", "conv", "upsample", "stack"))]
    assert calls.names.count("tilewright::upsampled_conv2d") == {"image": 2, "wan": 9, "qwen_image": 3}[name]
    assert calls.names.count("tilewright::conv2d_group_norm") == (8 if name == "image" else 0)
    assert left.count("aten::add") == (3 if name == "wan" else 1)  # Attention has a residual.


@pytest.mark.parametrize("name", ["image", "wan", "qwen_image"])
def test_tiled_and_sliced_decoding(name):
    stock, latents = build(name)
    model = fused(stock)
    for each in (stock, model):
        each.enable_slicing()
        each.enable_tiling(*() if name == "image" else (16, 16, 8, 8))
    expected = stock.decode(latents).sample
    stock.disable_tiling()
    assert distance(stock.decode(latents).sample, expected) > 1e-3
    assert distance(model.decode(latents).sample, expected) < 2e-5


def test_stock_and_fused_decoders_can_share_a_frame_cache():
    stock, latents = build("wan")
    decoders = {"stock": stock.decoder, "ours": fused(stock).decoder}

    def decode(*turns):
        cache = [None] * 64
        return torch.cat([decoders[turn](latents[:, :, t : t + 1], cache, [0]) for t, turn in enumerate(turns)], 2)

    expected = decode("stock", "stock", "stock")
    assert distance(decode("ours", "stock", "ours"), expected) < 2e-5
    assert distance(decode("stock", "ours", "stock"), expected) < 2e-5
    assert distance(decoders["ours"](latents), stock.decoder(latents)) < 2e-5


@pytest.mark.parametrize("name", ["image", "wan"])
def test_saving_loading_and_pickling(name, tmp_path):
    stock, latents = build(name)
    model = fused(stock)
    expected = model.decode(latents).sample
    assert safetensors.torch.save(model.state_dict()) == safetensors.torch.save(stock.state_dict())
    assert torch.equal(pickle.loads(pickle.dumps(model)).decode(latents).sample, expected)
    other = fused(fused(build(name)[0]))
    other.load_state_dict(stock.state_dict())
    assert torch.equal(other.decode(latents).sample, expected)
    model.save_pretrained(tmp_path)
    assert torch.equal(tw.from_pretrained(tmp_path).decode(latents).sample, expected)
    assert torch.equal(type(stock).from_pretrained(tmp_path).decode(latents).sample, stock.decode(latents).sample)


@pytest.mark.parametrize("name", ["image", "wan"])
def test_layers_with_hooks_are_still_called(name):
    stock, latents = build(name)
    model = fused(stock)
    for each in (stock, model):
        first, second = each.decoder.mid_block.resnets
        upsampler = each.decoder.up_blocks[0].upsamplers[0]
        for layer in (first.conv2, second.norm1, second.dropout, list(upsampler.modules())[-1]):
            layer.register_forward_hook(lambda layer, inputs, y: 0.5 * y)
    assert distance(model.decode(latents).sample, stock.decode(latents).sample) < 2e-5


@pytest.mark.parametrize("name", ["image", "wan"])
def test_gradients_autocast_and_compiling(name):
    stock, latents = build(name)
    model = fused(stock)
    with torch.enable_grad():
        z = latents.clone().requires_grad_()
        found, expected = (torch.autograd.grad(each.decode(z).sample.square().sum(), z)[0] for each in (model, stock))
    assert distance(found, expected) < 1e-4
    with torch.autocast("cpu", BF16):
        found, expected = (each.decode(latents).sample for each in (model, stock))
    assert found.dtype == expected.dtype
    assert distance(found, expected.double()) < 0.1
    compiled = torch.compile(model.decoder, backend="eager", fullgraph=True)
    assert distance(compiled(latents), stock.decoder(latents)) < 2e-5


def test_other_settings_and_skipped_blocks(capsys):
    stock, latents = image_model(act_fn="gelu").eval(), torch.randn(1, 4, 5, 5)
    stock.decoder.mid_block.resnets[0].output_scale_factor = 2
    stock.decoder.up_blocks[0].upsamplers[0].conv.padding_mode = "reflect"
    model = tw.accelerate(copy.deepcopy(stock), skip=["up_blocks.1"], fuse=True)
    assert distance(model.decode(latents).sample, stock.decode(latents).sample) < 2e-5
    report = capsys.readouterr().err
    assert "fused (activations; statistics; residual)" in report
    assert "not fused (in skip): decoder.up_blocks.1" in report


def test_the_same_blocks_in_other_models_get_plain_swaps():
    blocks = {"down_block_types": ["DownBlock2D"] * 2, "up_block_types": ["UpBlock2D"] * 2}
    stock = diffusers.UNet2DModel(block_out_channels=(32, 32), **blocks).eval()
    model, images = fused(stock), torch.randn(1, 3, 8, 8)
    assert not any(hasattr(module, "fused_parts") for module in model.modules())
    assert all(parameter.is_contiguous() for parameter in model.parameters())
    assert distance(model(images, 3).sample, stock(images, 3).sample) < 2e-5


def test_offloading_in_either_order():
    accelerate = pytest.importorskip("accelerate")
    stock, latents = build("wan")
    expected = stock.decode(latents).sample
    first = accelerate.cpu_offload(fused(stock), "cpu")
    second = tw.accelerate(accelerate.cpu_offload(stock, "cpu"), verbose=False, fuse=True)
    for model in (first, second):
        assert distance(model.decode(latents).sample, expected) < 2e-5
