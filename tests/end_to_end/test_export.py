"""torch.compile across input sizes, torch.export and ONNX."""

import hashlib
import io
import shutil

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.export import Dim

import torchsparse_ext as tsx
from tests import models
from tests.numerics import assert_outputs_close
from torchsparse_ext.formats import BlockSlices, Encoding, Matrix, Panels, Plain, Slices
from torchsparse_ext.formats.layouts import base as layout

PRODUCTS = r"^attention|convs|head|\.block\..*\.(q|k|v|o|wi|wo)$"


class Logits(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        extras = {"decoder_input_ids": x} if hasattr(self.model, "decoder") else {}
        return self.model(x, use_cache=False, **extras).logits


class Mixed(nn.Module):
    """Every kind of layer that torch has, with a tie."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(models.VOCAB, 16)
        self.attention = nn.MultiheadAttention(16, 4, add_bias_kv=True, batch_first=True)
        self.convs = nn.Sequential(nn.Conv2d(16, 16, 3, padding=1), nn.Conv2d(16, 16, 1))
        self.head = nn.Linear(16, models.VOCAB)
        self.head.weight = self.embed.weight

    def forward(self, ids):
        x = self.embed(ids)
        x = self.attention(x, x, x, key_padding_mask=ids == 0, need_weights=False)[0]
        return self.head(self.convs(x.mT.unsqueeze(2)).squeeze(2).mT)


def t5():
    return Logits(models.t5(num_layers=1))


def ids(batch, length):
    return models.tokens(batch=batch)[:, :length].clone(memory_format=torch.contiguous_format)


def of_any_size(x):
    torch._dynamo.maybe_mark_dynamic(x, [0, 1])
    return x


def rules(schedule=None):
    return [
        tsx.Prune(PRODUCTS, 0.5, schedule=schedule),
        tsx.Quantize(PRODUCTS, 4, group_size=16, schedule=schedule),
        tsx.QuantizeActivations(PRODUCTS, schedule=schedule),
    ]


def exported(model, **options):
    sizes = ({0: Dim.DYNAMIC, 1: Dim.DYNAMIC},)
    return torch.export.export(model, (ids(3, 10),), dynamic_shapes=sizes, **options)


def calls_of(program, op):
    return [node for node in program.graph.nodes if f"torchsparse_ext.{op}." in str(node.target)]


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def test_one_graph_serves_every_step_and_input_size_and_one_more_the_packed_model():
    counter, ends = CompileCounterWithBackend("aot_eager"), []

    def compiled(model):
        return torch.compile(model, backend=counter, fullgraph=True)

    for wrap in (lambda model: model, compiled):
        torch.manual_seed(0)
        model = Mixed()
        compressor = tsx.compress(model, rules(schedule=tsx.Schedule(1, 3)))
        compressor.attach(optimizer := torch.optim.SGD(model.parameters(), 0.01))
        for step in range(4):
            optimizer.zero_grad()
            models.loss_of(wrap(model), of_any_size(ids(2 + step, 10 - step))).backward()
            optimizer.step()
        ends.append(model.state_dict())
    assert counter.frame_count == 1
    assert_outputs_close(*ends)

    compressor.pack().eval()
    with torch.no_grad():
        for x in (ids(2, 9), ids(5, 6)):
            assert_outputs_close(compiled(model)(of_any_size(x)), model(x))
    assert counter.frame_count == 2


@pytest.mark.skipif(not shutil.which("c++"), reason="Inductor needs a C++ compiler")
def test_inductor_runs_a_packed_layer_on_a_transposed_input():
    layer = tsx.PackedLinear.from_dense(tsx.SparseLinear(8, 8, sparsity=0.8, bits=4))
    x = torch.randn(8, 8)
    with torch.no_grad():
        assert_outputs_close(torch.compile(lambda x: layer(x.T).T, fullgraph=True)(x), layer(x.T).T)


@pytest.mark.parametrize(("build", "strict"), [(Mixed, False), (Mixed, True), (t5, False)])
def test_an_exported_program_stays_packed_and_takes_any_size(build, strict):
    model = tsx.compress(build().eval(), rules()).pack()
    file = io.BytesIO()
    torch.export.save(exported(model, strict=strict), file)
    program = torch.export.load(io.BytesIO(file.getvalue()))
    with torch.no_grad():
        assert_outputs_close(program.module()(ids(5, 7)), model(ids(5, 7)))

    held = {t.data_ptr(): t.nbytes for t in (program.state_dict | program.constants).values()}
    assert sum(held.values()) <= tsx.report(model).nbytes
    assert calls_of(program, "rounded_linear")  # though gradients were on
    assert all(node.users for node in calls_of(program, "packed_lookup"))  # T5 peeks at `weight`


def test_a_program_with_another_layout_is_refused():
    program = exported(tsx.compress(Mixed().eval(), rules()).pack()).module()
    for node in calls_of(program, "rounded_linear"):
        node.update_arg(2, node.args[2].replace(layout.REVISION, "r0"))
    program.recompile()
    with pytest.raises(ValueError, match="export it again"):
        program(ids(3, 10))


def test_a_change_of_layout_raises_its_revision():
    numbers = torch.arange(40 * 600).view(40, 600) ** 2 % 251
    codes, groups = (numbers % 16 * (numbers < 60)).byte(), numbers[:, :5].contiguous() % 16
    floats, digest = Matrix.of_floats(codes.float()), hashlib.sha256()
    cases = [(floats, kind) for kind in (Plain, Slices, BlockSlices)]
    for bits in (4, 8):
        encoding = Encoding(40, 600, torch.float32, bits, 128, False)
        matrix = Matrix(encoding, codes, (groups + 1).bfloat16(), (groups > 13).byte())
        cases += [(matrix, kind) for kind in (Panels, Slices, BlockSlices)]
    for matrix, kind in cases:
        digest.update(kind(matrix.encoding).pack(matrix).numpy())
    assert (layout.REVISION, digest.hexdigest()[:16]) == ("r1", "9c4a508ac998bae9")


def run_in_onnxruntime(model, x):
    onnxruntime = pytest.importorskip("onnxruntime")
    pytest.importorskip("onnxscript")
    onnxruntime.disable_telemetry_events()
    sizes = ({0: Dim.DYNAMIC, 1: Dim.DYNAMIC},)
    program = torch.onnx.export(model, (ids(3, 10),), dynamic_shapes=sizes, dynamo=True)
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
    return torch.from_numpy(session.run(None, {"ids": x.numpy()})[0])


def test_a_finalized_and_shrunk_model_runs_in_onnxruntime():
    model, heads = Mixed().eval(), tsx.Prune("out_proj", 0.5, pattern="heads")
    compressor = tsx.compress(model, [*rules()[:2], heads])
    expected = model(ids(5, 7))
    compressor.finalize(shrink=True)
    assert model.attention.num_heads == 2
    assert_outputs_close(run_in_onnxruntime(model, ids(5, 7)), expected)


@pytest.mark.parametrize("finish", [lambda model: model, tsx.pack], ids=["training", "packed"])
def test_onnx_of_a_compressed_model_names_the_remedy(finish):
    pytest.importorskip("onnxscript")
    model = finish(nn.Sequential(tsx.SparseLinear(8, 8, sparsity=0.5)).eval())
    with pytest.raises(torch.onnx.OnnxExporterError, match=r"export what compressor\.finalize"):
        torch.onnx.export(model, (torch.randn(2, 8),), dynamo=True)
