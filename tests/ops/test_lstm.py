import pytest

from delegate.modelbuilder import ModelBuilder
from tests.support import assert_same, create, infer, load, noise

BATCH, STEPS, FEATURES, UNITS = 2, 4, 3, 5


def lstm(coupled=False, peephole=False, projection=0, norm=False, **params):
    model, outputs = ModelBuilder(), projection or UNITS
    seeds = iter(range(100))

    def weights(*shape, present=True):
        return noise(*shape, seed=next(seeds)) if present else None

    def by_gate(*shape, present=True):
        return [weights(*shape, present=present and (gate or not coupled)) for gate in range(4)]

    leading = (STEPS, BATCH) if params.get("time_major") else (BATCH, STEPS)
    inputs = [
        model.input((*leading, FEATURES)),
        *by_gate(UNITS, FEATURES),
        *by_gate(UNITS, outputs),
        *by_gate(UNITS, present=peephole)[:3],
        *by_gate(UNITS),
        weights(outputs, UNITS, present=projection),
        weights(outputs, present=projection),
        model.tensor((BATCH, outputs), is_variable=True),
        model.tensor((BATCH, UNITS), is_variable=True),
        *by_gate(UNITS, present=norm),
    ]
    result = model.tensor((*leading, outputs))
    params.setdefault("cell_activation", "TANH")
    model.add("UNIDIRECTIONAL_SEQUENCE_LSTM", inputs, [result], **params)
    model.output(model.op("NEG", result))
    return model


@pytest.mark.parametrize(
    "variant",
    [
        {},
        {"coupled": True, "peephole": True, "time_major": True, "cell_activation": "RELU"},
        {"peephole": True, "norm": True, "projection": 4, "cell_clip": 0.5, "projection_clip": 0.7},
    ],
    ids=["plain", "coupled", "everything"],
)
def test_state_carries_between_calls_until_reset(variant, target):
    model, gpu = lstm(**variant), create(target)
    stock, subject = load(model), load(model, gpu)
    inputs, answers = [noise(*model.inputs[0].shape)], []
    for call in range(3):
        if call == 2:
            stock.reset_all_variables()
            subject.reset_all_variables()
        answers.append(infer(subject, inputs))
        assert_same(answers[-1], infer(stock, inputs))
    assert (answers[0][0] != answers[1][0]).any()
    assert not gpu.report.left


def test_no_activation_is_left_as_the_stock_kernel_skips_a_step():
    gpu = create("cpu")
    load(lstm(cell_activation="NONE"), gpu)
    assert "its activation is NONE" in gpu.report.left[0].reason
