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
        *((name, ctypes.c_int32) for name in ("turns", "dimensions")),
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


Callback = ctypes.CFUNCTYPE(ctypes.c_int32, *[ctypes.c_void_p] * 2, *[ctypes.c_int32] * 2)
BAD_ARGUMENT, DAMAGED, FULL = -1, -4, -7
BAD_TEXT, UNSUPPORTED, BAD_STATE, UNWRITABLE = range(-13, -17, -1)
ENDED, STOPPED, CUT_OFF, CANCELLED = range(4)


class Reply(ctypes.Structure):
    """The `lmcast_reply` of lmcast.h."""

    _fields_ = (
        ("callback", Callback),
        ("context", ctypes.c_void_p),
        *((name, ctypes.c_int32) for name in ("max_tokens", "top_k")),
        *((name, ctypes.c_double) for name in ("temperature", "top_p", "min_p", "repeat_penalty")),
        *((name, ctypes.c_int32) for name in ("repeat_last_n", "stop_count")),
        ("stops", ctypes.POINTER(ctypes.c_char_p)),
        ("seed", ctypes.c_uint64),
        ("forgets", ctypes.c_int32),
    )


def counted(text):
    raw = text if isinstance(text, bytes) else text.encode()
    return raw, len(raw)


class Native:
    """A bundle that has been opened through its library's C interface."""

    def __init__(self, bundle, **options):
        self.library, self.model = ctypes.CDLL(library_of(bundle)), ctypes.c_void_p()
        self.library.lmcast_describe.restype = ctypes.POINTER(Info)
        self.library.lmcast_logits.restype = ctypes.POINTER(ctypes.c_float)
        self.library.lmcast_error.restype = ctypes.c_char_p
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

    def error(self, status):
        return self.library.lmcast_error(status).decode()

    def tokenize(self, text, special=True):
        """Return a text's tokens, or a status."""
        if (count := self.call("tokenize", *counted(text), int(special), None, 0)) < 0:
            return count
        tokens = (ctypes.c_int32 * count)()
        assert self.call("tokenize", *counted(text), int(special), tokens, count) == count
        return list(tokens)

    def start(self, system="", skips_thought=False):
        return self.call("start_chat", *counted(system), int(skips_thought))

    def chat(self, message, stop=(), most_pieces=None, **choices):
        """Return the status, the thought and the text. Each piece must be whole characters."""
        pieces = []

        def take(_, text, size, is_thought):
            pieces.append((ctypes.string_at(text, size), is_thought))
            return len(pieces) == most_pieces

        stops = (ctypes.c_char_p * len(stop))(*(text.encode() for text in stop))
        reply = Reply(Callback(take), stops=stops, stop_count=len(stop), **choices)
        status = self.call("chat", *counted(message), ctypes.byref(reply))
        return status, *("".join(p.decode() for p, k in pieces if k == kind) for kind in (1, 0))

    def embed(self, text, prompt=None):
        """Return a text's vector, or a status."""
        vector = np.zeros(self.info.dimensions or 1, np.float32)
        return (
            self.call("embed", *counted(text), prompt and prompt.encode(), vector.ctypes) or vector
        )

    def steps(self):
        """Return how many steps have run, in a model that keeps a profile."""

        class Time(ctypes.Structure):
            _fields_ = (("names", ctypes.c_char_p * 2), ("calls", ctypes.c_int64))

        self.call("profile", ctypes.byref(times := ctypes.POINTER(Time)()))
        return times[0].calls
