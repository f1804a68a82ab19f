import dataclasses

import pytest

from delegate import GpuBackend, GpuDelegateFactory, InferencePreference, Options, load_delegate


def test_backends_have_javas_numbers_and_place():
    assert GpuDelegateFactory.Options.GpuBackend is GpuBackend
    assert [GpuBackend.UNSET, GpuBackend.OPENCL, GpuBackend.OPENGL] == [0, 1, 2]


@pytest.mark.parametrize(
    ("text", "name"), [(" OpenCL\n", "OPENCL"), ("cl", "OPENCL"), ("GL", "OPENGL"), ("cpu", "CPU")]
)
def test_parse(text, name):
    assert GpuBackend.parse(text) is GpuBackend[name]


@pytest.mark.parametrize("text", ["metal", "", None])
def test_parse_lists_the_choices(text):
    with pytest.raises(ValueError, match="unset, opencl, opengl, cpu"):
        GpuBackend.parse(text)


def test_defaults_keep_the_cpus_answer_and_are_frozen():
    options = Options()
    assert (options.precision_loss_allowed, options.max_delegated_partitions) == (False, None)
    assert options == Options.from_dict({})
    with pytest.raises(dataclasses.FrozenInstanceError):
        options.backend = GpuBackend.CPU


@pytest.mark.parametrize(
    ("fields", "error"),
    [
        ({"backend": 99}, ValueError),
        ({"backend": None}, TypeError),
        ({"device": -1}, ValueError),
        ({"device": " "}, ValueError),
        ({"precision_loss_allowed": "false"}, TypeError),
        ({"inference_preference": "fastest"}, ValueError),
        ({"serialization_dir": 3}, TypeError),
        ({"max_delegated_partitions": 0}, ValueError),
        ({"min_nodes_per_partition": 1.5}, TypeError),
        ({"num_threads": True}, TypeError),
    ],
)
def test_a_bad_field_is_named(fields, error):
    with pytest.raises(error, match=next(iter(fields))):
        Options(**fields)


@pytest.mark.parametrize(
    ("entries", "fields"),
    [
        ({"backend": " GL ", "device": "1"}, {"backend": GpuBackend.OPENGL, "device": 1}),
        (
            {"backend": "1", "device": "Mali-G610"},
            {"backend": GpuBackend.OPENCL, "device": "Mali-G610"},
        ),
        (
            {"precision_loss_allowed": "True", "num_threads": 2},
            {"precision_loss_allowed": True, "num_threads": 2},
        ),
        ({"num_threads": "-1", "model_token": "None", "serialization_dir": ""}, {}),
        (
            {"inference_preference": "1"},
            {"inference_preference": InferencePreference.SUSTAINED_SPEED},
        ),
        ({"inference_preference": "balanced"}, {"inference_preference": 2}),
        ({"is_precision_loss_allowed": "1"}, {"precision_loss_allowed": True}),
        ({"is_precision_loss_allowed": "-1"}, {}),
        ({"is_precision_loss_allowed": "0", "inference_priority1": "2"}, {}),
        (
            {"inference_priority1": "2", "inference_priority2": "3"},
            {"precision_loss_allowed": True},
        ),
        ({"experimental_flags": "0"}, {"quantized_models_allowed": False}),
        ({"experimental_flags": "7", "backend": "cl"}, {"backend": GpuBackend.OPENCL}),
        ({"experimental_flags": "13"}, {"backend": GpuBackend.OPENGL}),
        ({"max_delegated_partitions": "0"}, {"max_delegated_partitions": 1}),
    ],
)
def test_from_dict(entries, fields):
    assert Options.from_dict(entries) == Options(**fields)


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"precison_loss_allowed": "1"}, "nearest known one is 'precision_loss_allowed'"),
        ({"num_threads": "two"}, "num_threads is 'two'"),
        ({"quantized_models_allowed": "maybe"}, "true or false"),
        ({"inference_priority1": "0"}, "priorities"),
        ({"inference_priority2": "1"}, "priorities"),
        ({"experimental_flags": "2", "backend": "gl"}, "contradict"),
        ({"is_precision_loss_allowed": "1", "precision_loss_allowed": "no"}, "contradict"),
    ],
)
def test_from_dict_explains_bad_entries(entries, message):
    with pytest.raises(ValueError, match=message):
        Options.from_dict(entries)


def test_a_library_path_is_not_options():
    with pytest.raises(TypeError, match="mapping"):
        load_delegate("libtensorflowlite_gpu_delegate.so")
