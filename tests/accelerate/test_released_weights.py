"""Trained VAEs and UNets, whose activations have large means and outliers that random ones lack."""

import diffusers
import pytest
import torch

import ditfuse
from support.call import launches
from support.small_models import kernel_counts, pictures, relative_error, released

each_half = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)


def assert_as_close_as_stock(model, run, x, dtype):
    if dtype == torch.float16 and not x.is_cuda:
        pytest.skip("most CPUs take minutes for float16 convolutions")
    exact = run(x)
    model.to(dtype)
    stock = run(x.to(dtype))
    ditfuse.accelerate(model)
    with launches() as ran:
        got = run(x.to(dtype))
    assert kernel_counts(ran)["group_norm+silu"] >= 29
    # On the CPU a stock convolution adds its bias before it rounds, so the two errors are alike,
    # and their ratio varies by chance. There the bound is that of every other 16-bit model.
    bound = 1 if x.is_cuda else 1.15
    assert relative_error(got, exact) <= bound * relative_error(stock, exact)


@each_half
@torch.no_grad()
def test_a_decoded_picture_is_as_close_to_float32_as_stock_s(device, dtype):
    vae = released(diffusers.AutoencoderKL, "stabilityai/sd-vae-ft-mse", device)
    z = vae.encode(pictures(8, 256 if device == "cuda" else 32, device)).latent_dist.mean
    assert_as_close_as_stock(vae, lambda z: vae.decode(z).sample, z, dtype)


@each_half
@torch.no_grad()
def test_predicted_noise_is_as_close_to_float32_as_stock_s(device, dtype):
    unet = released(diffusers.UNet2DModel, "google/ddpm-cifar10-32", device)
    x = (pictures(2, 32, device) + torch.randn(2, 3, 32, 32).to(device)) / 2**0.5
    assert_as_close_as_stock(unet, lambda x: unet(x, 256).sample, x, dtype)
