"""The structs of `lmcast_device.h`, for ctypes. The header says what their fields mean."""

from ctypes import (
    CFUNCTYPE,
    POINTER,
    Structure,
    c_char,
    c_char_p,
    c_double,
    c_int32,
    c_int64,
    c_uint64,
    c_void_p,
)
from typing import Any

VERSION = 1

MOST_OPERANDS, MOST_ATTRIBUTES, LONGEST_NAME = 16, 4, 31

# The values of a tensor's `axis`.
AXES = {None: 0, "rows": 1, "wanted": 2}


def _fields(type: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, type) for name in names.split()]


class CTensor(Structure):
    _fields_ = (
        ("format", c_char * 16),
        ("axis", c_int64),
        ("shape", c_int64 * 4),
        *_fields(c_int64, "width pitch bits group has_zeros"),
        ("input_scale", c_double),
    )


class CAttribute(Structure):
    _fields_ = ("name", c_char * 16), ("value", c_double)


class COp(Structure):
    _fields_ = (
        *_fields(c_char * (LONGEST_NAME + 1), "label kernel"),
        *_fields(c_int64, "kernel_ops result operand_count"),
        ("operands", c_int64 * MOST_OPERANDS),
        ("attributes", CAttribute * MOST_ATTRIBUTES),
    )


class CSegment(Structure):
    _fields_ = (
        *_fields(c_int64, "tensor_count op_count"),
        ("tensors", POINTER(CTensor)),
        ("ops", POINTER(COp)),
        *_fields(c_int64, "may_round code_size"),
        ("code", c_void_p),
    )


class CCall(Structure):
    _fields_ = *_fields(c_int64, "rows wanted"), ("addresses", POINTER(c_uint64))


class CInfo(Structure):
    _fields_ = (
        *_fields(c_char_p, "name hardware weights activations cache"),
        ("patterns", POINTER(c_char_p)),
        ("tolerance", c_double),
        ("has_links", c_int64),
    )


Exchange = CFUNCTYPE(c_int32, c_void_p, c_int64, c_void_p)


class COptions(Structure):
    _fields_ = *_fields(c_int32, "threads rank ranks ordinal"), ("exchange", Exchange)


class CTable(Structure):
    _fields_ = (
        ("version", c_int64),
        ("describe", CFUNCTYPE(POINTER(CInfo))),
        ("refusal", CFUNCTYPE(c_char_p, POINTER(CSegment))),
        ("open", CFUNCTYPE(c_char_p, POINTER(COptions), POINTER(c_void_p))),
        ("close", CFUNCTYPE(None, c_void_p)),
        ("allocate", CFUNCTYPE(c_char_p, c_void_p, c_int64, POINTER(c_uint64))),
        ("write", CFUNCTYPE(c_char_p, c_void_p, c_uint64, c_void_p, c_int64)),
        ("read", CFUNCTYPE(c_char_p, c_void_p, c_void_p, c_uint64, c_int64)),
        ("load", CFUNCTYPE(c_char_p, c_void_p, POINTER(CSegment), POINTER(c_void_p))),
        ("run", CFUNCTYPE(c_char_p, c_void_p, c_void_p, POINTER(CCall))),
        ("times", CFUNCTYPE(c_char_p, c_void_p, c_void_p, POINTER(c_double))),
    )
