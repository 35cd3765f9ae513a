import torch


def str_dtype_to_trt(name):
    return getattr(torch, {"fp8": "float8_e4m3fn"}.get(name, name))
