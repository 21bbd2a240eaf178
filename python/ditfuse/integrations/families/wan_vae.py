"""The causal video VAE of Wan 2.1 and 2.2, and its copy in Qwen-Image. For inference.

It decodes a few frames at a time, and keeps each convolution's last two input frames in a list
that every layer updates, which the rewriter cannot follow. Here each norm writes straight into the
next convolution's input, behind those frames. The list holds what the stock code would find there,
so fused and stock layers can be mixed.

The encoder and the decoder are channels-last inside. A layer that is called from anywhere
else returns a contiguous tensor, unless its weights are channels-last.
"""

import math
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ditfuse._core.images import empty_channels_last, is_channels_last
from ditfuse._core.torch_private import has_hooks, is_recording
from ditfuse.integrations import layouts
from ditfuse.integrations.formulas import CONV2D, CONV3D, SILU, Formula, is_plain
from ditfuse.integrations.fusion import Declined, fuses
from ditfuse.integrations.slots import is_wrapped
from ditfuse.integrations.sources import Source, TorchSource, recognises
from ditfuse.ops.channels import bias_residual_add, channel_rmsnorm, upsample_nearest

Cache = list[Any] | None
Writer = Callable[..., Tensor]
"""One of our ops with its options bound. It takes a tensor and `out`."""

_CACHED_FRAMES = 2
# F.normalize divides by max(length, this). See `rewriter.statistics` for why a norm's eps serves.
_SHORTEST = 1e-12
# What the list holds for an upsampler that has skipped the first frame, and seen no other yet.
_NO_FRAMES_YET = "Rep"

_NOT_INFERENCE = Declined("it is fused only for eager inference without autocast")
_UNUSUAL_INPUT = Declined("its input is not a plain, non-empty video in the dtype of its weights")


def _source(name: str, *functions: str) -> Source:
    return Source(f"Wan{name}", *functions, copies=[f"QwenImage{name}"])


def _is_causal(conv: Any) -> bool:
    left, right, top, bottom, past, future = conv._padding
    return (
        recognises(CONV3D.name, nn.Conv3d)
        and type(conv)._conv_forward is nn.Conv3d._conv_forward
        and (conv.padding, conv.padding_mode) == ((0, 0, 0), "zeros")
        and conv.stride == conv.dilation == (1, 1, 1)
        and conv.groups == 1
        and (left, top, future) == (right, bottom, 0)
        and past == conv.weight.shape[2] - 1
        and past in (0, _CACHED_FRAMES)
    )


def _is_over_channels(norm: Any) -> bool:
    return (
        norm.channel_first
        and is_plain(norm.gamma)
        and norm.gamma.shape[1:] == (1, 1, 1)
        and norm.scale == len(norm.gamma) ** 0.5
        and not isinstance(norm.bias, Tensor)
        and norm.bias == 0
    )


_RESAMPLE = _source("Resample")
_SEQUENTIAL = TorchSource(nn.Sequential)

_CAUSAL = Formula("a causal convolution", (_source("CausalConv3d"),), _is_causal)
_NORM = Formula("an RMS norm over channels", (_source("RMS_norm"),), _is_over_channels)
_IDENTITY = Formula("an Identity", (TorchSource(nn.Identity),))
_DROPOUT = Formula(
    "an idle Dropout", (TorchSource(nn.Dropout),), lambda layer: not layer.training or layer.p == 0
)
_DOUBLING = Formula(
    "nearest upsampling by 2",
    (_source("Upsample"),),
    lambda layer: (layer.mode, layer.scale_factor, layer.size) == ("nearest-exact", (2, 2), None),
)
_PLAIN_CONV2D = Formula("a plain Conv2d", (CONV2D,), lambda conv: conv.padding_mode == "zeros")
_UPSAMPLER = Formula(
    "upsampling and a convolution",
    (_SEQUENTIAL,),
    lambda layers: len(layers) == 2 and _DOUBLING.fits(layers[0]) and _PLAIN_CONV2D.fits(layers[1]),
)
_ZERO_PADDING = Formula(
    "zero padding",
    (TorchSource(nn.ZeroPad2d),),
    lambda pad: pad.value == 0 and min(pad.padding) >= 0,
)
_DOWNSAMPLER = Formula(
    "padding and a convolution",
    (_SEQUENTIAL,),
    lambda layers: (
        len(layers) == 2 and _ZERO_PADDING.fits(layers[0]) and _PLAIN_CONV2D.fits(layers[1])
    ),
)


def _refusal(module: nn.Module, x: Tensor) -> Declined | None:
    if is_recording() or torch.is_autocast_enabled(x.device.type):
        return _NOT_INFERENCE
    weights = list(module.parameters())
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (x, *weights)):
        return _NOT_INFERENCE
    is_usual = is_plain(x) and x.dim() == 5 and x.numel() > 0
    return None if is_usual and all(w.dtype == x.dtype for w in weights) else _UNUSUAL_INPUT


class _Layout(threading.local):
    is_free = False
    """Whether a fused encoder or decoder is running, in which only known code sees the tensors."""


_layout = _Layout()


def _as_stock(conv: Any, result: Tensor) -> Tensor:
    """A layer's result in the layout that its caller may rely on, given its last convolution."""
    keeps_layout = _layout.is_free or is_channels_last(conv.weight)
    return result if keeps_layout else layouts.to_contiguous(result)


def _norm_silu(norm: Any, input_bias: Tensor | None = None) -> Writer:
    weight = norm.gamma.flatten()
    eps = _SHORTEST**2 / len(weight)
    return partial(channel_rmsnorm, weight=weight, eps=eps, silu=True, input_bias=input_bias)


def _convolve(conv: Any, frames: Tensor) -> Tensor:
    """Without the bias. With fewer frames than the kernel has, the missing ones count as zeros."""
    weight, padding = conv.weight, (conv._padding[2], conv._padding[0])
    if frames.shape[2] == 1:
        return F.conv2d(frames[:, :, 0], weight[:, :, -1], padding=padding).unsqueeze(2)
    return F.conv3d(frames, weight[:, :, -frames.shape[2] :], padding=(0, *padding))


def _behind(history: Tensor | None, x: Tensor, write: Writer) -> Tensor:
    """`write(x)` behind the frames before it. A single frame needs no zeros in their place."""
    known = 0 if history is None else history.shape[2]
    past = known if x.shape[2] == 1 else _CACHED_FRAMES
    if past == 0:
        return write(x)
    frames = empty_channels_last(x, (*x.shape[:2], past + x.shape[2], *x.shape[3:]))
    if known < past:
        frames[:, :, : past - known].zero_()
    if history is not None:
        frames[:, :, past - known : past].copy_(history)
    write(x, out=frames[:, :, past:])
    return frames


def _causal_input(x: Tensor, write: Writer, cache: Cache, index: list[int]) -> Tensor:
    """`write(x)` as a causal convolution's input. It uses and advances one cache entry."""
    history = None if cache is None else cache[index[0]]
    frames = _behind(history if isinstance(history, Tensor) else None, x, write)
    if cache is not None:
        # A view would keep all the frames allocated.
        is_short = frames.shape[2] <= _CACHED_FRAMES
        cache[index[0]] = frames if is_short else frames[:, :, -_CACHED_FRAMES:].clone()
        index[0] += 1
    return frames


def _with_bias(conv: Any, result: Tensor) -> Tensor:
    result = layouts.to_channels_last(result)  # Some of PyTorch's convolutions are only planar.
    return bias_residual_add(result, conv.bias, out=result)


def _has_past(*convs: Any) -> bool:
    return all(conv.weight.shape[2] > 1 for conv in convs)


def _has_other_shortcut(block: Any) -> bool:
    shortcut = block.conv_shortcut
    return not (_IDENTITY.fits(shortcut) or (_CAUSAL.fits(shortcut) and not _has_past(shortcut)))


@fuses(
    _source("ResidualBlock"),
    bypasses=dict.fromkeys(("norm1", "norm2"), _NORM)
    | dict.fromkeys(("conv1", "conv2"), _CAUSAL)
    | {"nonlinearity": SILU, "dropout": _DROPOUT},
    unless={
        "its conv_shortcut has hooks, or is not a plain one": _has_other_shortcut,
        "its convolutions see only one frame": lambda b: not _has_past(b.conv1, b.conv2),
    },
)
def residual_block(block: Any, x: Tensor, feat_cache: Cache = None, feat_idx: Any = None) -> Any:
    if (refusal := _refusal(block, x) or _lacks_index(feat_cache, feat_idx)) is not None:
        return refusal
    residual, bias = layouts.to_channels_last(x), block.conv2.bias
    # Each step replaces h, so that the one before is freed at once.
    h = _causal_input(residual, _norm_silu(block.norm1), feat_cache, feat_idx)
    h = _convolve(block.conv1, h)
    h = _causal_input(h, _norm_silu(block.norm2, block.conv1.bias), feat_cache, feat_idx)
    h = _convolve(block.conv2, h)
    if not isinstance(shortcut := block.conv_shortcut, nn.Identity):
        residual = _convolve(shortcut, residual)
        if shortcut.bias is not None:
            bias = shortcut.bias if bias is None else bias + shortcut.bias
    h = layouts.to_channels_last(h)
    return _as_stock(block.conv2, bias_residual_add(h, bias, residual, out=h))


def _lacks_index(cache: Cache, index: Any) -> Declined | None:
    """The stock code would count in its own default argument."""
    return Declined("it was given a cache without feat_idx") if cache and index is None else None


def _doubles_frames(layer: Any) -> bool:
    return bool(layer.mode == "upsample3d")


def _convolve_frames(conv: Any, video: Tensor, samples: int) -> Tensor:
    """Applies a Conv2d to each frame. As in the stock code, each frame stays one block."""
    frames = video.movedim(1, -1).flatten(0, 1).movedim(-1, 1)
    h = F.conv2d(frames, conv.weight, None, conv.stride, conv.padding, conv.dilation, conv.groups)
    return torch.unflatten(_as_stock(conv, _with_bias(conv, h)), 0, (samples, -1)).transpose(1, 2)


@fuses(
    _RESAMPLE,
    applies=lambda layer, parent: str(getattr(layer, "mode", "")).startswith("upsample"),
    bypasses={"resample": _UPSAMPLER},
    unless={
        "it no longer upsamples": lambda layer: layer.mode not in ("upsample2d", "upsample3d"),
        "its time_conv has hooks, or is not a causal convolution": lambda layer: (
            _doubles_frames(layer)
            and not (_CAUSAL.fits(layer.time_conv) and _has_past(layer.time_conv))
        ),
    },
)
def upsample(layer: Any, x: Tensor, feat_cache: Cache = None, feat_idx: Any = None) -> Any:
    if (refusal := _refusal(layer, x) or _lacks_index(feat_cache, feat_idx)) is not None:
        return refusal
    h = x
    if _doubles_frames(layer) and feat_cache is not None:
        if feat_cache[feat_idx[0]] is None:
            feat_cache[feat_idx[0]] = _NO_FRAMES_YET
            feat_idx[0] += 1
        else:
            h = _convolve(
                layer.time_conv, _causal_input(x, bias_residual_add, feat_cache, feat_idx)
            )
            # The halves of the channels are two consecutive frames. Upsampling reads them in place.
            h = _with_bias(layer.time_conv, h).transpose(1, 2).flatten(0, 1)
            h = h.unflatten(1, (2, -1)).transpose(1, 2)
    return _convolve_frames(layer.resample[1], upsample_nearest(h), len(x))


@fuses(
    _RESAMPLE,
    applies=lambda layer, parent: str(getattr(layer, "mode", "")).startswith("downsample"),
    bypasses={"resample": _DOWNSAMPLER},
    unless={"it no longer downsamples": lambda layer: not layer.mode.startswith("downsample")},
)
def downsample(layer: Any, x: Tensor, feat_cache: Cache = None, feat_idx: Any = None) -> Any:
    if (refusal := _refusal(layer, x) or _lacks_index(feat_cache, feat_idx)) is not None:
        return refusal
    padding = layer.resample[0].padding
    h = layouts.empty_padded(x, padding)
    layouts.fill_padding(h, padding, False, bias_residual_add(x, out=layouts.interior(h, padding)))
    h = _convolve_frames(layer.resample[1], h, len(x))
    if layer.mode != "downsample3d" or feat_cache is None:
        return h
    history, feat_cache[feat_idx[0]] = feat_cache[feat_idx[0]], h[:, :, -1:].clone()
    feat_idx[0] += 1
    if history is None:
        return h
    frames = torch.cat([history[:, :, -1:], h], 2)
    return layer.time_conv(layouts.to_channels_last(frames) if _layout.is_free else frames)


@fuses(Source("DupUp3D"))
def upsampling_shortcut(layer: Any, x: Tensor, first_chunk: bool = False) -> Any:
    """Wan 2.2's pixel shuffle of repeated channels. Along the last axes it only repeats."""
    if (refusal := _refusal(layer, x)) is not None:
        return refusal
    factors = [layer.factor_t, layer.factor_s, layer.factor_s]
    split = next((i for i in range(4) if math.prod(factors[i:]) == layer.repeats), None)
    if split is None:
        return Declined("it repeats channels for only a part of an axis")
    if not _layout.is_free:
        return Declined("it gains only inside a fused decoder")
    shuffled, repeated = factors[:split] + [1] * (3 - split), [1] * split + factors[split:]
    space = [size * factor for size, factor in zip(x.shape[2:], shuffled, strict=True)]
    h = x.unflatten(1, (layer.out_channels, *shuffled)).permute(0, 5, 2, 6, 3, 7, 4, 1)
    h = h.reshape(len(x), *space, layer.out_channels).movedim(-1, 1)
    h = upsample_nearest(h, frames=repeated[0], height=repeated[1], width=repeated[2])
    return h[:, :, layer.factor_t - 1 :] if first_chunk else h


def _run_network(
    network: Any, x: Tensor, cache: Cache, index: Any, layers: list[Callable[..., Tensor]]
) -> Any:
    if (refusal := _refusal(network, x) or _lacks_index(cache, index)) is not None:
        return refusal
    h = _convolve(network.conv_in, _causal_input(x, bias_residual_add, cache, index))
    h = _with_bias(network.conv_in, h)
    was_free, _layout.is_free = _layout.is_free, True
    try:
        for layer in layers:
            h = layer(h) if cache is None else layer(h, feat_cache=cache, feat_idx=index)
    finally:
        _layout.is_free = was_free
    h = _causal_input(h, _norm_silu(network.norm_out), cache, index)
    h = _as_stock(network.conv_out, _convolve(network.conv_out, h))
    bias = network.conv_out.bias
    # A picture's three channels are too few for our kernel.
    return h if bias is None else h.add_(bias[:, None, None, None])


def _has_inner_hooks(network: nn.Module) -> bool:
    """They would be given channels-last tensors, and might `view` them."""
    return any(has_hooks(m) or is_wrapped(m) for m in network.modules() if m is not network)


def _fuses_network(source: Source) -> Callable[[Any], Any]:
    return fuses(
        source,
        bypasses={"conv_in": _CAUSAL, "norm_out": _NORM, "nonlinearity": SILU, "conv_out": _CAUSAL},
        unless={
            "one of its layers has hooks": _has_inner_hooks,
            "its convolutions see only one frame": lambda n: not _has_past(n.conv_in, n.conv_out),
        },
    )


@_fuses_network(_source("Encoder3d"))
def encoder(encoder: Any, x: Tensor, feat_cache: Cache = None, feat_idx: Any = None) -> Any:
    return _run_network(encoder, x, feat_cache, feat_idx, [*encoder.down_blocks, encoder.mid_block])


@_fuses_network(Source("WanDecoder3d"))
def decoder(
    decoder: Any,
    x: Tensor,
    feat_cache: Cache = None,
    feat_idx: Any = None,
    first_chunk: bool = False,
) -> Any:
    blocks = [partial(block, first_chunk=first_chunk) for block in decoder.up_blocks]
    return _run_network(decoder, x, feat_cache, feat_idx, [decoder.mid_block, *blocks])


@_fuses_network(Source("QwenImageDecoder3d"))
def qwen_decoder(decoder: Any, x: Tensor, feat_cache: Cache = None, feat_idx: Any = None) -> Any:
    return _run_network(decoder, x, feat_cache, feat_idx, [decoder.mid_block, *decoder.up_blocks])
