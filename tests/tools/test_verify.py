import pytest

from lmcast import SourceError
from lmcast.runtime.runner import Runner
from lmcast.tools.verify import verify
from tests.checkpoints import editing_tensors

TEXT = "Some text to run. " * 9


@pytest.mark.parametrize("case", ["gemma4-small", "lfm2", "phi3"])
def test_every_layer_of_a_true_bundle_is_near_its_source(built, case):
    report = verify(Runner(built(case, "f32", chunk=50)), TEXT, None, None)
    assert (report.passed, report.first_bad_layer) == (True, None)
    assert all(0 < layer.own_error < 1e-4 for layer in report.layers[1:])


@pytest.mark.parametrize("quant", ["f32", "int4"])
@pytest.mark.parametrize(
    ("tensor", "layer"),
    [
        ("model.embed_tokens.weight", "embedding"),
        ("model.layers.0.mlp.down_proj.weight", "layer.0"),
        ("model.layers.1.self_attn.o_proj.weight", "layer.1"),
        ("lm_head.weight", "logits"),
    ],
)
def test_only_the_layer_that_differs_is_blamed(compiled, checkpoint, quant, tensor, layer):
    with editing_tensors(checkpoint) as tensors:
        tensors[tensor] = tensors[tensor][::-1].copy()
    report = verify(Runner(compiled(quant)), TEXT, str(checkpoint), None)
    assert [e.name for e in report.layers if e.own_error > report.layer_tolerance] == [layer]
    assert (report.passed, report.first_bad_layer) == (False, layer)


def test_a_source_of_another_shape_is_refused(compiled, family):
    with pytest.raises(SourceError, match="another vocabulary, width or depth"):
        verify(Runner(compiled()), None, str(family("lfm2")), None)
