"""Rounding to nearest in each scaled format. Each function returns the stored tensors, the config's settings,
and the values that they decode to."""

import ml_dtypes
import numpy as np

E4M3 = ml_dtypes.float8_e4m3fn
GROUP_SIZE = 32


def pack(codes, bits):
    """Along the last axis, into little-endian 32-bit words."""
    stream = (codes[..., None].astype(np.uint8) >> np.arange(bits, dtype=np.uint8)) & 1
    return np.ascontiguousarray(np.packbits(stream.reshape(len(codes), -1), axis=1, bitorder="little")).view(
        np.int32
    )


def round_groups(weight, bits):
    """Codes, zeros, scales, and the values that they decode to."""
    groups = weight.reshape(len(weight), -1, GROUP_SIZE)
    low, high = groups.min(2, keepdims=True), groups.max(2, keepdims=True)
    scales = ((high - low) / (2**bits - 1)).astype(np.float16)
    zeros = np.clip(np.rint(-low / scales), 1, 2**bits - 1)
    codes = np.clip(np.rint(groups / scales) + zeros, 0, 2**bits - 1)
    return (
        codes.reshape(weight.shape),
        zeros[..., 0],
        scales[..., 0],
        ((codes - zeros) * scales).reshape(weight.shape),
    )


def quantize_gptq(weight, bits=4, version=1, is_reordered=False):
    order = (
        np.random.default_rng(1).permutation(weight.shape[1]) if is_reordered else np.arange(weight.shape[1])
    )
    codes, zeros, scales, decoded = round_groups(weight[:, order], bits)
    inverse = np.argsort(order)
    parts = {
        "qweight": pack(codes[:, inverse], bits).T,
        "qzeros": pack(zeros.T - (version == 1), bits),
        "scales": scales.T,
    }
    settings = {
        "quant_method": "gptq",
        "bits": bits,
        "group_size": GROUP_SIZE,
        "checkpoint_format": ["gptq", "gptq_v2"][version - 1],
    }
    return parts | {"g_idx": (inverse // GROUP_SIZE).astype(np.int32)}, settings, decoded[:, inverse]


def quantize_awq(weight):
    codes, zeros, scales, decoded = round_groups(weight, 4)
    order = np.arange(len(weight)).reshape(-1, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]].ravel()
    parts = {"qweight": pack(codes.T[:, order], 4), "qzeros": pack(zeros.T[:, order], 4), "scales": scales.T}
    return parts, {"quant_method": "awq", "bits": 4, "group_size": GROUP_SIZE, "version": "gemm"}, decoded


def quantize_packed(weight):
    codes, zeros, scales, decoded = round_groups(weight, 4)
    parts = {"weight_packed": pack(codes, 4), "weight_zero_point": pack(zeros.T, 4).T, "weight_scale": scales}
    return parts | {"weight_shape": np.array(weight.shape)}, {"quant_method": "compressed-tensors"}, decoded


def quantize_mlx(weight):
    codes, zeros, scales, _ = round_groups(weight, 4)
    biases = (-zeros * scales).astype(np.float16)
    decoded = codes * np.repeat(scales, GROUP_SIZE, 1) + np.repeat(biases, GROUP_SIZE, 1)
    return (
        {"weight": pack(codes, 4).view(np.uint32), "scales": scales, "biases": biases},
        {"bits": 4, "group_size": GROUP_SIZE},
        decoded,
    )


def quantize_blocks(weight, block, dtype=E4M3, scale_name="weight_scale"):
    """With one scale for each block of that shape, of which the last may be short."""
    largest = np.abs(weight)
    for axis in (0, 1):
        largest = np.maximum.reduceat(largest, np.arange(0, weight.shape[axis], block[axis]), axis)
    scales = largest / np.float32(127 if dtype == np.int8 else ml_dtypes.finfo(dtype).max)
    expanded = np.repeat(np.repeat(scales, block[0], 0), block[1], 1)[: weight.shape[0], : weight.shape[1]]
    codes = (np.rint(weight / expanded) if dtype == np.int8 else weight / expanded).astype(dtype)
    parts = {"weight": codes, scale_name: scales.squeeze(), "input_scale": np.float32([0.1])}
    return parts, {"quant_method": "fp8"}, codes.astype(np.float32) * expanded


def quantize_nvfp4(weight):
    global_scale = np.abs(weight).max() / np.float32(6 * 448)
    scales = (np.abs(weight).reshape(len(weight), -1, 16).max(2) / 6 / global_scale).astype(E4M3)
    expanded = np.repeat(scales.astype(np.float32) * global_scale, 16, 1)
    codes = np.clip(weight / expanded, -6, 6).astype(ml_dtypes.float4_e2m1fn)
    parts = {
        "weight": pack(codes.view(np.uint8), 4).view(np.uint8),
        "weight_scale": scales,
        "weight_scale_2": np.array(global_scale),
    }
    return parts, {"quant_method": "modelopt"}, codes.astype(np.float32) * expanded


QUANTIZERS = {
    "gptq": quantize_gptq,
    "gptq-v2-reordered": lambda weight: quantize_gptq(weight, version=2, is_reordered=True),
    "gptq-3": lambda weight: quantize_gptq(weight, bits=3),
    "gptq-8": lambda weight: quantize_gptq(weight, bits=8),
    "awq": quantize_awq,
    "packed": quantize_packed,
    "mlx": quantize_mlx,
    "fp8-tensor": lambda weight: quantize_blocks(weight, weight.shape),
    "fp8-row": lambda weight: quantize_blocks(weight, (1, weight.shape[1]), ml_dtypes.float8_e5m2),
    "fp8-block": lambda weight: quantize_blocks(weight, (128, 128), scale_name="weight_scale_inv"),
    "int8-row": lambda weight: quantize_blocks(weight, (1, weight.shape[1]), np.int8),
    "nvfp4": quantize_nvfp4,
}
