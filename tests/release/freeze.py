"""Makes `frozen-N.tar.xz`: small bundles of format N, with the results and states that they gave.

Run `python -m tests.release.freeze FILE` for the release that first writes that format. It needs
OpenCL and WebGPU, and CUDA runs on the tests' stand-in.
"""

import sys
import tarfile
import tempfile
from contextlib import nullcontext
from pathlib import Path

import numpy as np

import lmcast
from tests.adapters import write_adapter
from tests.checkpoints import editing_tensors, random_ids
from tests.cuda_on_cpu import imitated_gpu
from tests.families import write_family
from tests.pooling import write_pooler
from tests.vision import ALL_VISION, asking, random_image, write_vision

# Each bundle's family and compile options. Together they hold every kind of stored data.
FIRST_CASES = {
    "windows": ("gemma3", {"kv": "int8"}),
    "convolution": ("lfm2", {}),
    "longrope": ("phi3", {}),
    "adapter": ("qwen3", {}),
    "idefics3": ("idefics3", {}),
    "lfm2-vl": ("lfm2-vl", {}),
    "gemma4": ("gemma4-both-ways", {}),
    "mllama": ("mllama", {}),
    "opencl": ("lfm2-vl", {"device": "opencl"}),
    "onnx": ("gemma4-both-ways", {"device": "onnx"}),
    "onnx-split": ("lfm2", {"device": "onnx", "split": "layers"}),
    "npu": ("qwen2", {"device": "npu"}),
    "npu-split": ("lfm2", {"device": "npu", "split": "layers"}),
    "shards": ("qwen2", {"shards": 4}),  # it has two KV heads
}
CASES = FIRST_CASES | {
    "delta-net": ("qwen3.5", {}),
    "mamba": ("granite-h", {"kv": "bf16"}),
    "experts": ("gpt-oss", {}),
    "latent": ("glm", {}),
    "qwen3-vl": ("qwen3-vl", {"tower_tokens": 64}),
    "embedder": ("xlm-roberta", {}),
    "reranker": ("bert-rerank", {}),
    "cuda": ("qwen3.5", {"device": "cuda"}),
    "webgpu": ("qwen3-moe", {"device": "webgpu"}),
}
POOLERS = "embedder", "reranker"

# The bundles that come with a saved state, one for each kind of state.
SAVED = "windows", "convolution", "longrope", "delta-net", "mamba", "latent"

# Every x86-64 CPU runs this target. The longest prompt takes several chunks.
_OPTIONS = {"quant": "int4", "target": "x86-64", "context": 192, "chunk": 64, "batch": 2}


def logits_of(bundle, image):
    """Of prompts on each side of the windows' and LongRoPE's lengths, and with each other input."""
    with lmcast.load(bundle, threads=1) as model:
        if model.task != "generate":
            texts = ["Paris lies on the Seine.", "Été"]
            embeds = model.task == "embed"
            return {"texts": model.embed(texts) if embeds else model.rerank("Where?", texts)[None]}
        prompts = {"short": (random_ids(20), None), "long": (random_ids(150), None)}
        prompts |= {name: (random_ids(20), name) for name in model.adapters}
        if CASES[bundle.name][0] in ALL_VISION:
            prompts["image"] = asking("Before ", image, " after."), None
        return {name: model.logits(p, adapter=a)[-2:] for name, (p, a) in prompts.items()}


def _compile(name, sources, folder):
    family, options = CASES[name]
    write = write_vision if family in ALL_VISION else write_family
    source = (write_pooler if name in POOLERS else write)(sources / name, family)
    with editing_tensors(source) as tensors:  # matrices of two values compress well
        tensors |= {key: np.sign(t) * t.std() for key, t in tensors.items() if t.ndim == 2}
    if name == "adapter":
        lora = write_adapter(source, sources / "lora", r=2, target_modules=["q_proj", "lm_head"])
        options = {"lora": {"tuned": lora}}
    sizes = {"context": None, "chunk": None} if name in POOLERS else {}
    return lmcast.compile(source, folder / name, **_OPTIONS | sizes | options)


def _anonymous(entry):
    return entry.replace(mtime=0, uid=0, gid=0, uname="", gname="", deep=False)


def freeze(archive):
    with tempfile.TemporaryDirectory() as sources, tempfile.TemporaryDirectory() as work:
        folder = Path(work)
        random_image(50, 37).save(image := folder / "image.png")
        for name in CASES:
            with imitated_gpu(Path(sources, "gpu")) if name == "cuda" else nullcontext():
                bundle = _compile(name, Path(sources), folder)
                np.savez(folder / f"{name}.npz", **logits_of(bundle, image))
            if name in SAVED:
                lmcast.load(bundle).save_state(random_ids(150)[:60], folder / f"{name}.state")
        with tarfile.open(archive, "w:xz", preset=9) as file:
            for path in sorted(folder.iterdir()):
                file.add(path, path.name, filter=_anonymous)


if __name__ == "__main__":
    freeze(sys.argv[1])
