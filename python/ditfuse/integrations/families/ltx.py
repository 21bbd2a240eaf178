"""LTX-Video's rotary tables. Its blocks are traced."""

from typing import Any

from torch import Tensor

from ditfuse.integrations import slots
from ditfuse.integrations.fusion import Declined, fuses
from ditfuse.integrations.sources import Source

_OWN_POSITIONS = Declined("its samples may have positions of their own")


@fuses(Source("LTXVideoRotaryPosEmbed", "forward", "_prepare_video_coords"))
def rotary_tables(
    rope: Any,
    hidden_states: Tensor,
    num_frames: int | None = None,
    height: int | None = None,
    width: int | None = None,
    rope_interpolation_scale: Any = None,
    video_coords: Tensor | None = None,
) -> Any:
    """One sample's tables, broadcast. Every block reads them, and they are larger than q and k."""
    scales = () if rope_interpolation_scale is None else rope_interpolation_scale
    if video_coords is not None or any(isinstance(s, Tensor) and s.dim() > 0 for s in scales):
        return _OWN_POSITIONS
    sizes = num_frames, height, width, rope_interpolation_scale
    tables = slots.stock_forward(type(rope))(rope, hidden_states[:1], *sizes)
    return tuple([table.expand(hidden_states.shape[0], -1, -1) for table in tables])
