"""Which output feeds which input, under the names that real exports use."""

import pytest
from onnx import TensorProto, helper

from tracediff import TracediffError
from tracediff.backends.stream import pair_state
from tracediff.graph.model import Model


def make_model(inputs, outputs, reads=None):
    """Each output reads all inputs, unless `reads` names its own."""

    def declare(shapes):
        return [
            helper.make_tensor_value_info(name, TensorProto.FLOAT, shape) for name, shape in shapes.items()
        ]

    nodes = [helper.make_node("Sum", (reads or {}).get(name, list(inputs)), [name]) for name in outputs]
    return Model(
        helper.make_model(helper.make_graph(nodes, "g", declare(inputs), declare(outputs))), None, None
    )


@pytest.mark.parametrize(
    "names",
    [
        "state:stateN",
        "h:hn c:cn",
        "h0:hn c0:cn",
        "conv_cache:conv_cache_out tra_cache:tra_cache_out",
        "state0:new_state0 state1:new_state1",
        "cache_last_channel:cache_last_channel_next cache_last_channel_len:cache_last_channel_next_len",
        "input_states_1:output_states_1 input_states_2:output_states_2",
        "att_cache:r_att_cache cnn_cache:r_cnn_cache",
        "in_cache0:out_cache0 in_cache1:out_cache1",
        "k_cache_self_0_in:k_cache_self_0_out v_cache_self_0_in:v_cache_self_0_out",
        "r1i:r1o r2i:r2o",
        "past.0.conv:present.0.conv past.1.conv:present.1.conv",
    ],
)
def test_names_pair_in_any_order(names, random):
    pairs = dict(reversed(pair.split(":")) for pair in names.split())
    for _ in range(5):
        outputs = dict.fromkeys(map(str, random.permutation(["enh", *pairs])), (1, 8))
        assert pair_state(make_model(dict.fromkeys(["mix", *pairs.values()], (1, 8)), outputs)) == pairs


def test_shapes_pair_what_has_no_name():
    model = make_model(
        {"input_2": (1, 9), "input_3": (1, 2, 4)}, {"activation_2": (1, 9), "stack_2": ("N", 2, 4)}
    )
    assert pair_state(model) == {"stack_2": "input_3"}
    assert pair_state(model, ["NONE"]) == {}


@pytest.mark.parametrize(
    ("inputs", "outputs", "reads"),
    [
        ({"left": (1, 8), "right": (1, 8)}, {"a": (1, 8), "b": (1, 8)}, None),
        ({"image": (1, 9), "text": (1, 8)}, {"a": (1, 8), "b": (1, 8)}, {"a": ["image"], "b": ["text"]}),
        ({"input_1": (1, 9), "input_2": (1, 1)}, {"output_1": (1, 9), "output_2": (1, 1)}, None),
        (
            {"image": (1, 3, None, None), "hint": (1, 1, None, None)},
            {"a": (1, 3), "b": (1, 1, None, None)},
            None,
        ),
    ],
)
def test_a_chance_likeness_is_no_state(inputs, outputs, reads):
    assert pair_state(make_model(inputs, outputs, reads)) == {}


def test_the_user_overrules_and_is_checked():
    model = make_model({"x": (1, 8), "a=b": (1, 8), "c": (1, 4)}, {"y": (1, 8), "z": (1, 8)})
    assert pair_state(model, ["y=a=b"]) == {"y": "a=b"}
    for stated, problem in [
        (["y=q"], "OUTPUT=INPUT"),
        (["y=c"], "same type and shape"),
        (["y=x", "z=x"], "twice"),
    ]:
        with pytest.raises(TracediffError, match=problem):
            pair_state(model, stated)
