"""Which mmproj beside a model is taken as its tower."""

import pytest

from lmcast.families.registry import GGUF_READERS
from lmcast.sources.gguf import pairing
from lmcast.sources.gguf.file import read_file
from tests.converted import write_gguf, write_header

TOWER = {"clip.projector_type": "idefics3", "clip.vision.projection_dim": 32}


def tower_beside(model):
    return pairing.tower_among(model.paths[0].parent.glob("*mmproj*"), model, GGUF_READERS)


def write_pair(folder, tower_file, model_keys, tower_keys):
    model, tower = ({f"general.{k}": v for k, v in x.items()} for x in (model_keys, tower_keys))
    write_gguf(folder / tower_file, "clip", TOWER | tower, {})
    return read_file(write_header(folder / "Tiny-1B-Q4_K_M.gguf", "llama", (), model))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("tower_file", "model", "tower"),
    [
        ("mmproj-tiny-1b-f16.gguf", {}, {}),
        ("mmproj-F16.gguf", {"name": "Tiny 1B"}, {"name": "tiny-1b"}),
        ("mmproj-model-f16.gguf", {}, {"name": "Tiny 1B"}),
        ("mmproj.gguf", {"name": "Tiny 1B"}, {}),
    ],
)
def test_the_models_own_tower_is_taken(tmp_path, tower_file, model, tower):
    write_header(tmp_path / "Tiny-1B-Q8_0.gguf", "llama")
    assert tower_beside(write_pair(tmp_path, tower_file, model, tower)).paths[0].name == tower_file


@pytest.mark.parametrize(
    ("tower_file", "model", "tower"),
    [
        ("mmproj-F16.gguf", {"name": "Tiny 1B"}, {"name": "Other 1B"}),
        ("mmproj-Tiny-1B-F16.gguf", {"name": "Tiny 1B"}, {"name": "Other 1B"}),
        ("mmproj-F16.gguf", {}, {"name": "Other 1B"}),
        ("mmproj-F16.gguf", {"finetune": "it"}, {"finetune": "Other"}),
    ],
)
def test_a_tower_whose_header_names_another_model_is_left_out(tmp_path, tower_file, model, tower):
    with pytest.warns(match="left out: .* made for 'Other.* --mmproj"):
        assert tower_beside(write_pair(tmp_path, tower_file, model, tower)) is None


def test_a_tower_with_no_name_is_left_out_among_several_models(tmp_path):
    write_header(tmp_path / "Other-1B-Q4_K_M.gguf", "llama")
    with pytest.warns(match="the folder holds several"):
        assert tower_beside(write_pair(tmp_path, "mmproj-F16.gguf", {}, {})) is None


def test_a_damaged_tower_is_left_out(tmp_path):
    (tmp_path / "mmproj-m.gguf").write_bytes(b"GGUF")
    with pytest.warns(match="tower is left out: .*cut off"):
        assert tower_beside(read_file(write_header(tmp_path / "m.gguf", "llama"))) is None
