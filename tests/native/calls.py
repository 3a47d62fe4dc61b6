"""The calls of lmcast.h, made from Python."""

import ctypes

import numpy as np

from lmcast.native import host


def library_of(bundle, machine=None):
    return next(bundle.glob(f"{machine or host.machine()}-linux-*.so"))


class Info(ctypes.Structure):
    """The `lmcast_info` of lmcast.h."""

    _fields_ = (
        ("target", ctypes.c_char_p),
        *((name, ctypes.c_int32) for name in ("vocabulary", "context", "length", "adapters")),
        *((name, ctypes.c_int32) for name in ("width", "height", "image_length")),
    )


class Options(ctypes.Structure):
    """The `lmcast_options` of lmcast.h."""

    _fields_ = (
        ("threads", ctypes.c_int32),
        ("context", ctypes.c_int32),
        ("memory", ctypes.c_int64),
        ("device", ctypes.c_char_p),
        ("profile", ctypes.c_int32),
    )


class Native:
    """A bundle that has been opened through its library's C interface."""

    def __init__(self, bundle, **options):
        self.library, self.model = ctypes.CDLL(library_of(bundle)), ctypes.c_void_p()
        self.library.lmcast_describe.restype = ctypes.POINTER(Info)
        self.library.lmcast_logits.restype = ctypes.POINTER(ctypes.c_float)
        chosen = ctypes.byref(Options(threads=2, **options))
        opener = self.library.lmcast_open_with if options else self.library.lmcast_open
        self.status = opener(bytes(bundle), chosen if options else 2, ctypes.byref(self.model))
        self.info = None if self.status else self.call("describe").contents

    def call(self, name, *arguments):
        return getattr(self.library, f"lmcast_{name}")(self.model, *arguments)

    def feed(self, ids):
        return self.call("feed_tokens", (ctypes.c_int32 * len(ids))(*ids), len(ids))

    def step(self):
        assert self.call("step") == 0
        return np.ctypeslib.as_array(self.call("logits"), [self.info.vocabulary]).copy()
