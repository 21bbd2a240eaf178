"""The transformer in the UNets of SDXL and Stable Diffusion 2. Its blocks are traced.

It turns an image into tokens and back. PyTorch makes both copies without tiling, at a fifth of a
plain copy's speed, and the strided tokens keep the first projection's bias out of its product.
"""

from typing import Any

import torch
from torch import Tensor

from ditfuse.integrations import layouts
from ditfuse.integrations.fusion import Declined, fuses
from ditfuse.integrations.joins import is_plain_inference
from ditfuse.integrations.sources import Source

_NOT_INFERENCE = Declined("it is fused only for eager inference on plain tensors")
_SOURCE = Source(
    "Transformer2DModel",
    "forward",
    "_operate_on_continuous_inputs",
    "_get_output_for_continuous_inputs",
)


def _applies(model: Any, parent: Any) -> bool:
    # A model that is passed by itself may get a CUDA graph, which a hand-written forward rules out.
    return parent is not None and all(
        getattr(model, setting, False)
        for setting in ("is_input_continuous", "use_linear_projection")
    )


@fuses(_SOURCE, applies=_applies)
def transformer(
    model: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor | None = None,
    timestep: Tensor | None = None,
    added_cond_kwargs: Any = None,
    class_labels: Tensor | None = None,
    cross_attention_kwargs: Any = None,
    attention_mask: Tensor | None = None,
    encoder_attention_mask: Tensor | None = None,
    return_dict: bool = True,
) -> Any:
    if torch.is_grad_enabled() or not is_plain_inference(hidden_states):
        return _NOT_INFERENCE
    # A UNet asks for a tuple, and has already turned its masks of two axes into biases.
    masks = {"attention_mask": attention_mask, "encoder_attention_mask": encoder_attention_mask}
    has_raw_mask = any(mask is not None and mask.dim() == 2 for mask in masks.values())
    if return_dict or has_raw_mask or hidden_states.dim() != 4:
        return NotImplemented
    pixels = layouts.to_channels_last(model.norm(hidden_states)).movedim(1, -1)
    tokens = model.proj_in(pixels.flatten(1, 2))
    for block in model.transformer_blocks:
        tokens = block(
            tokens,
            **masks,
            encoder_hidden_states=encoder_hidden_states,
            timestep=timestep,
            cross_attention_kwargs=cross_attention_kwargs,
            class_labels=class_labels,
        )
    update = model.proj_out(tokens).reshape(pixels.shape).movedim(-1, 1)
    return (layouts.to_contiguous(update) + hidden_states,)
