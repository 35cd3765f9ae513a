"""Weight formats that between them have every structure that a native engine holds."""

from dataclasses import replace

from trtkit.model.formats import FP8_BLOCK, FP8_CHANNEL, INT4, INT4_G64, INT8, MXFP4, NVFP4, WeightFormat

STRUCTURES = [
    INT4,
    INT4_G64,
    NVFP4,
    MXFP4,
    FP8_BLOCK,
    FP8_CHANNEL,
    replace(INT4, has_zero_points=True, has_input_factors=True),
    replace(INT4_G64, has_group_index=True),
    replace(INT4, group_size=24),
    replace(INT8, has_input_factors=True),
    WeightFormat("int4", "channel"),
    WeightFormat("int8", group_size=32, has_zero_points=True),
]
