"""The edits of an ONNX graph, on small graphs that are written out here."""

import json
import logging

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest
import torch
from torch.testing import assert_close

from uqconvert.files.export.int8.quantising import quantised
from uqconvert.files.export.int8.weights import rounded
from uqconvert.files.export.skipping import skip_settled_rows
from uqconvert.files.export.translating import Session


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


def graph_of(text, **weights):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 20]> {text}')
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(np.asarray(v), name) for name, v in weights.items()
    )
    return ir.from_proto(onnx.shape_inference.infer_shapes(model, data_prop=True))


def results(model, x):
    return Session(model)([torch.from_numpy(x)])


def norm(name, seed):
    gain = normal(8, seed=seed)
    gain[0] = 0
    return {
        f"g{name}": gain,
        f"b{name}": normal(8, seed=seed + 1),
        "mean": normal(8),
        "var": np.exp(normal(8)),
    }


CONVOLUTIONS = """g (float[batch, 8, 6, 6] x) => (float[batch, 8, H, W] y) {{
    {}
    y = Conv(inner, head)
}}"""
LINEAR = "g (float[batch, 5, 8] x) => (float[batch, 5, 8] y) {{ {} y = MatMul(inner, last) }}"
OUTER = "o = Mul(s, r) f = Reshape(o, layout) own = Mul({}, f)"


@pytest.mark.parametrize(
    ("frame", "body", "products"),
    [
        # Two draws' norms, with gains that are negative or zero, behind one convolution.
        (
            CONVOLUTIONS,
            "c = Conv(x, w, b1) n = BatchNormalization(c, g1, b1, mean, var) "
            "m = BatchNormalization(c, g2, b2, mean, var) a = Add(n, m) inner = Relu(a)",
            2,
        ),
        # The negative values that a ReLU drops are still read by the sum.
        (CONVOLUTIONS, "c = Conv(x, w) p = Relu(c) inner = Add(p, c)", 1),
        (CONVOLUTIONS, "c = Conv(x, w) p = MaxPool<kernel_shape=[2, 2]>(c) inner = Relu(p)", 1),
        (CONVOLUTIONS, "c = Conv(x, w) inner = Clip(c, low, high)", 1),
        (CONVOLUTIONS, "inner = Conv<group=2>(x, grouped)", 1),
        (CONVOLUTIONS, OUTER.format("w") + " c = Conv(x, own) d = Conv(x, w) inner = Add(c, d)", 2),
        (LINEAR, "inner = MatMul(x, matrix)", 1),
        (LINEAR, OUTER.format("matrix") + " t = Transpose<perm=[1, 0]>(own) inner = MatMul(x, t)", 1),
    ],
)
def test_a_quantised_graph_is_close_to_its_source_and_stores_a_weight_once(
    frame, body, products, monkeypatch
):
    weights = {"w": normal(8, 8, 3, 3), "grouped": normal(8, 4, 3, 3), "head": normal(8, 8, 1, 1)}
    weights |= {"matrix": normal(8, 8), "last": normal(8, 8, seed=1), **norm(1, 1), **norm(2, 3)}
    weights |= {
        "s": normal(1, 8, 1),
        "r": np.sign(normal(1, 1, 8)),
        "low": np.float32(2),
        "high": np.float32(9),
    }
    weights["layout"] = np.array([8, 8] if frame == LINEAR else [8, 8, 1, 1])
    x = 1 + (normal(16, 5, 8) if frame == LINEAR else normal(16, 8, 6, 6))
    (expected,) = results(model := graph_of(frame.format(body), **weights), x)
    monkeypatch.setattr(logging.root, "handlers", [])
    model = quantised(model, [[x]])
    assert not logging.root.handlers
    (found,) = results(model, x)
    assert (
        0 < (found - expected).std() < 0.04 * expected.std()
        and (found - expected).mean().abs() < 0.005 * expected.std()
    )
    ops = [node.op_type for node in model.graph]
    assert ops.count("QLinearConv") + ops.count("MatMulIntegerToFloat") == products and ops[-1] in (
        "Conv",
        "MatMul",
    )
    assert (
        sum(
            each.const_value.dtype == ir.DataType.INT8 and each.const_value.size > 1
            for each in model.graph.initializers.values()
        )
        == 1
    )


def test_a_layer_that_reads_a_tables_columns_stays_in_float32():
    text = "g (float[batch, 8] x) => (float[batch, 8] y) { a = Gemm(x, w) b = Gemm<transB=1>(a, w, c) y = Gemm(b, w) }"
    (expected,) = results(model := graph_of(text, w=normal(8, 8), c=normal(8)), x := normal(16, 8))
    model = quantised(model, [[x]])
    ops = [node.op_type for node in model.graph if node.op_type.startswith(("Gemm", "MatMul"))]
    assert ops == ["Gemm", "MatMulIntegerToFloat", "Gemm"]
    assert (results(model, x)[0] - expected).std() < 0.04 * expected.std()


def test_the_bias_makes_up_for_the_rounding_of_a_weight():
    """One large weight in each row rounds all the others to zero."""
    weight = np.full((8, 8), 0.005, np.float32) + np.eye(8, dtype=np.float32)
    text = LINEAR.format("inner = MatMul(x, w)")
    (expected,) = results(
        model := graph_of(text, w=weight, last=np.eye(8, dtype=np.float32)), x := 3 + normal(64, 5, 8)
    )
    assert (results(quantised(model, [[x]]), x)[0] - expected).mean().abs() < 0.01 < 7 * 3 * 0.005


def test_each_kernel_keeps_its_sum():
    integers, scale, error = rounded(weight := normal(6, 5, 3, 3))
    missing = weight / scale[:, None, None, None] - integers
    assert (
        np.abs(integers).max() == 64
        and np.abs(missing).max() < 1
        and np.abs(missing.sum((2, 3))).max() <= 0.5
    )
    np.testing.assert_allclose(error, missing.sum((2, 3)) * scale[:, None], atol=1e-6)


# The later work reads the trunk, the size of the batch, and the result of an earlier choice.
STAGES = """g (float[batch, 4] x) => (float[batch, 4] y) <float[batch, 4] later, bool[batch, 1] mask> {
    trunk = Neg(x)
    score = ReduceMin<keepdims=0>(x, one)
    unsettled = Greater(score, zero)
    mask = Reshape(unsettled, column)
    size = Shape(x)
    grown = Softplus(trunk)
    later = Reshape(grown, size)
    merged = Where(mask, later, trunk)
    last = Softsign(merged)
    y = Where(mask, last, merged)
}"""


@pytest.mark.parametrize("signs", [[1], [-1], [-1, -1, -1], [1, 1, 1], [-1, 1, -1, -1, 1]])
def test_the_later_work_runs_on_the_unsettled_rows_alone(signs, tmp_path):
    model = graph_of(STAGES, one=np.array([1]), zero=np.float32(0), column=np.array([-1, 1]))
    (expected,) = results(model, x := np.abs(normal(len(signs), 4)) * np.float32(signs)[:, None])
    skip_settled_rows(model)
    options = onnxruntime.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")
    session = onnxruntime.InferenceSession(ir.to_proto(model).SerializeToString(), options)
    assert_close(torch.from_numpy(session.run(None, {"x": x})[0]), expected)
    session.end_profiling()
    calls = [
        each["args"] for each in json.loads(next(tmp_path.iterdir()).read_text()) if "op_name" in each["args"]
    ]
    for op, rows in (("Neg", len(signs)), ("Softplus", signs.count(1)), ("Softsign", signs.count(1))):
        assert [each["input_type_shape"][0]["float"][0] for each in calls if each["op_name"] == op] == [
            rows
        ] * bool(rows)
