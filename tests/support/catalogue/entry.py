"""What the tables are made of: the small sizes, and the inputs that many models share."""

import inspect

import torch

HEADS, HEAD, WIDTH = 4, 16, 64
TEXT, POOLED = 24, 40  # the widths of the prompt's tokens and of the pooled prompt

# Every class gets these for the arguments that it has, unless its entry says otherwise.
# They are sizes only: a setting that changes the code path belongs in the entry.
_NAMES_BY_SIZE = {
    2: "num_layers num_single_layers num_refiner_layers n_layers depth num_hidden_layers "
    "num_text_blocks num_audio_blocks num_visual_blocks",
    HEADS: "num_attention_heads num_heads n_heads n_kv_heads",
    HEAD: "attention_head_dim head_dim",
    WIDTH: "dim model_dim hidden_size caption_projection_dim cross_attention_dim",
    TEXT: "joint_attention_dim text_dim text_embed_dim caption_channels cap_feat_dim "
    "in_text_dim context_in_dim",
    POOLED: "pooled_projection_dim in_text_dim2 text_embed_2_dim",
    32: "time_embed_dim time_dim freq_dim adaln_lora_dim condition_dim pos_embed_max_size",
    96: "ffn_dim ff_dim intermediate_size",
    (4, 6, 6): "axes_dims_rope axes_dim_rope rope_axes_dim axes_dims rope_dim rope_dim_list",
}
SIZES = {name: size for size, names in _NAMES_BY_SIZE.items() for name in names.split()}


class Entry:
    """`inputs` turns a `Sampler` into the call's keywords; `config` goes to the constructor.

    `finish` completes a model that its constructor leaves unable to run.
    """

    def __init__(self, inputs, finish=lambda model: model, **config):
        self.inputs, self.finish, self.config = inputs, finish, config

    def make(self, cls):
        accepted = inspect.signature(cls.__init__).parameters
        sizes = {name: SIZES[name] for name in accepted if name in SIZES}
        if "rope_scaling" in self.config:  # Cosmos 3 reads its axes there, unless it is given these
            sizes.pop("rope_axes_dim", None)
        return self.finish(cls(**sizes | self.config))


class Sampler:
    """Draws the inputs of one call, on the CPU. Heights and widths count tokens."""

    def __init__(self, model, device, dtype, batch, size):
        self.model, self.device, self.dtype = model, device, dtype
        self.batch, self.size = batch, size
        self.config = getattr(model, "config", None)
        self.frames, self.height, self.width = self.grid = 3, 3 + size, 5
        self.area = self.height * self.width
        self.volume = self.frames * self.area
        self.words = 7 + 2 * size
        # Models multiply these by 1000 in their own dtype, which is exact for powers of two.
        self.sigma = 0.5 ** (1 + torch.arange(batch) % 4)
        self.t = 1000 * self.sigma
        # The same, for the pipelines that cast them to the dtype of the latents.
        self.cast_sigma, self.cast_t = self.sigma.to(dtype), self.t.to(dtype)

    def noise(self, *shape):
        return torch.randn(shape).bfloat16().to(self.dtype)

    def randn(self, *shape):
        return self.noise(self.batch, *shape)

    def each(self, value, dtype=None):
        """Gives every sample the same value."""
        value = torch.as_tensor(value, dtype=dtype or self.dtype)
        return value.expand(self.batch, *value.shape).clone()

    def tokens(self, count=None, channels=None):
        return self.randn(count or self.area, channels or self.config.in_channels)

    def image(self, patch=2, channels=None):
        channels = channels or self.config.in_channels
        return self.randn(channels, patch * self.height, patch * self.width)

    def video(self, patch=2, channels=None, frames=None):
        shape = frames or self.frames, patch * self.height, patch * self.width
        return self.randn(channels or self.config.in_channels, *shape)

    def text(self, width=TEXT, words=None):
        return self.randn(words or self.words, width)

    def mask(self, dtype=torch.int64, words=None):
        """The first prompt fills its row, and the next ones are padded."""
        words = words or self.words
        return (torch.arange(words) < words - torch.arange(self.batch)[:, None] % 3).to(dtype)

    def positions(self, *grid):
        """One row of coordinates for each point of the grid."""
        return torch.cartesian_prod(*map(torch.arange, grid)).view(-1, len(grid))

    def rotary(self, *grid):
        """Cosines and sines for a grid, with each angle repeated for both members of its pair."""
        angles = self.positions(*grid).float() @ torch.rand(len(grid), HEAD // 2)
        return angles.cos().repeat_interleave(2, dim=1), angles.sin().repeat_interleave(2, dim=1)

    def call(self, latents, timestep, text=None, **more):
        """The three keywords that most models take, and any others."""
        text = self.text() if text is None else text
        return {
            "hidden_states": latents,
            "timestep": timestep,
            "encoder_hidden_states": text,
        } | more

    def masked(self, latents, timestep, mask_dtype=torch.int64, **more):
        return self.call(latents, timestep, encoder_attention_mask=self.mask(mask_dtype), **more)


def keywords(**kwargs):
    return kwargs


def plus(inputs, **more):
    """Extends a function of a `Sampler` with more keywords, each a constant or such a function."""
    return lambda s: inputs(s) | {k: v(s) if callable(v) else v for k, v in more.items()}
