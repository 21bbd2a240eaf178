"""A part of the catalogue, chosen for its variety. `checks.coverage` runs all of it."""

import pytest

from support import catalogue
from support.survey import survey

ROTATING = [
    "ZImageTransformer2DModel",
    "ChromaTransformer2DModel",
    "CogVideoXTransformer3DModel/rotary",
    "LTXVideoTransformer3DModel/per_token",
    "LTX2VideoTransformer3DModel",
    "Kandinsky5Transformer3DModel",
]
OTHERS = ["SD3Transformer2DModel/sd35", "PixArtTransformer2DModel", "SD3ControlNetModel"]


@pytest.mark.parametrize("key", ROTATING + OTHERS)
def test_the_blocks_are_fused_and_match_stock(device, key):
    found = survey(key, device)
    assert found.matches and found.is_fully_fused, found
    assert key in OTHERS or found.kernels["qk_norm_rope"]


@pytest.mark.parametrize("key", ["MochiTransformer3DModel", "UNet2DConditionModel/sdxl"])
def test_a_model_that_is_fused_in_part_matches_stock(device, key):
    found = survey(key, device)
    assert found.matches and found.kernels, found


def test_every_class_is_listed():
    listed = {catalogue.class_name(key) for key in catalogue.CATALOGUE} | set(catalogue.UNBUILDABLE)
    assert set(catalogue.all_classes()) <= listed
