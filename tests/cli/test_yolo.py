"""What `run` makes of Ultralytics' YOLO files.

The models take 64 by 32 pixels. The square photo fills the middle half of that, at a tenth of its
size, so the input's point (x, y) is the photo's (10 * (x - 16), 10 * y).
"""

import io
import json
import zipfile

import numpy as np
import pytest
from PIL import Image

from delegate.cli.run.drawing import colour_of
from delegate.graph import Quantization
from delegate.modelbuilder import ModelBuilder
from tests.cli.models import echo, metadata, packed, tensor

WHITE = 255, 255, 255
NHWC, NCHW = (1, 32, 64, 3), (1, 3, 32, 64)
SHARES = np.array([64, 32, 64, 32])
ANCHORS = 42

# A centre and a size, then the scores of a cat and a dog.
RAW = [
    [32, 16, 16, 16, 0.1, 0.9],
    [33, 16, 16, 16, 0.1, 0.8],  # the same dog again
    [32, 16, 16, 16, 0.3, 0.0],  # a cat in the same place
    [20, 4, 4, 4, 0.2, 0.0],  # too unsure
    [6, 16, 8, 8, 0.7, 0.0],  # in the border
]
LISTED = [[24, 8, 40, 24, 0.9, 1], [24, 8, 40, 24, 0.3, 0], [18, 2, 22, 6, 0.2, 0]]
FOUND = (
    "0.9000  dog (1)  left 80, top 80, right 240, bottom 240\n"
    "0.3000  cat (0)  left 80, top 80, right 240, bottom 240\n"
)


@pytest.fixture(autouse=True)
def photo(tmp_path):
    Image.new("RGB", (320, 320), WHITE).save(tmp_path / "x.png")


def record(task="detect", **fields):
    names = {0: "cat", 1: "dog"}
    return {"author": "Ultralytics", "stride": 32, "task": task, "names": names} | fields


def with_member(model, text, name="metadata.json"):
    content = io.BytesIO(model.build())
    with zipfile.ZipFile(content, "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(name, text)
    return content.getvalue()


def giving(*values, shape=NHWC, quantization=None):
    model = ModelBuilder()
    zero = model.op("MUL", model.op("MEAN", model.input(shape), [0, 1, 2, 3]), 0.0)
    for each in values:
        result = model.op("ADD", np.array(each, np.float32), zero)
        if quantization:
            result = model.op("QUANTIZE", result, dtype="int8", quantization=quantization)
        model.output(result)
    return model


def exported(model, task="detect", **fields):
    return with_member(model, json.dumps(record(task, **fields)))


def listed(rows, units=1):
    """A head with a row for each box, padded with zeros."""
    table = np.zeros((1, ANCHORS, len(rows[0])))
    table[0, : len(rows)] = rows
    table[..., :4] /= units
    return table


def raw(rows, units=SHARES):
    return listed(rows, units).transpose(0, 2, 1)


@pytest.mark.parametrize("shape", [NHWC, NCHW])
@pytest.mark.parametrize(
    "head", [raw(RAW), raw(RAW, 1), listed(LISTED), listed(LISTED, SHARES)], ids=range(4)
)
def test_each_head_gives_the_same_boxes_on_the_photo(command, save, head, shape):
    model = save(exported(giving(head, shape=shape)))
    assert command("run", model, "x.png", "--output", "out.png") == FOUND
    with Image.open("out.png") as drawn:
        assert [drawn.getpixel((x, 200)) for x in (79, 80, 160)] == [WHITE, colour_of(1), WHITE]


def test_the_records_of_older_exporters(command, save):
    model = giving(raw(RAW))
    for name in ("temp_meta.txt", "TFLITE_ULTRALYTICS_METADATA.json"):
        for text in (str(record()), json.dumps(record())):
            # They list the record as the output's label file.
            content = packed(model, metadata([tensor()], [tensor(labels=name)]), **{name: text})
            assert command("run", save(content), "x.png") == FOUND


def test_yolov5_multiplies_its_scores_by_an_objectness(command, save):
    rows = [[*each[:4], 0.9, each[4] / 0.9, each[5] / 0.9] for each in RAW]
    text = str({"stride": 32, "names": ["cat", "dog"]})
    model = with_member(giving(listed(rows, SHARES)), text, "meta.txt")
    assert command("run", save(model), "x.png") == FOUND


def test_rt_detr_gives_centres_in_a_stretched_photo(command, save):
    model = exported(giving(listed([[0.5, 0.5, 0.5, 0.5, 0.9, 1]])), head="RTDETRDecoder")
    assert command("run", save(model), "x.png") == FOUND.splitlines(keepends=True)[0]


def test_an_8_bit_head(command, save):
    model = giving(raw(RAW), quantization=Quantization((1 / 256,), (-128,)))
    boxes = command("run", save(exported(model)), "x.png", "--json")["boxes"]
    assert [(x["label"], round(x["score"], 2), x["box"]) for x in boxes] == [
        ("dog", 0.9, [80, 80, 240, 240]),
        ("cat", 0.3, [80, 80, 240, 240]),
    ]


def test_an_end_to_end_head_keeps_boxes_that_overlap(command, save):
    model = exported(giving(listed([LISTED[0], [25, 8, 41, 24, 0.8, 1]])))
    boxes = command("run", save(model), "x.png", "--threshold", 0, "--json")["boxes"]
    assert [each["box"][0] for each in boxes] == [80, 90]


def test_flags_and_an_array_for_a_photo(command, save):
    model = save(exported(giving(raw(RAW))))
    assert "left 20, top 20, right 60" in command("run", model, "x.png", "--threshold", 0.15)
    assert "no box has a score of 0.95" in command("run", model, "x.png", "--threshold", 0.95)
    arguments = "run", model, "x.png", "--top", 1, "--labels"
    (line,) = command(*arguments, save(b"chat\nchien", "l.txt")).splitlines()
    assert "chien (1)" in line
    assert "2 scores and the labels name 1" in command(*arguments, save(b"chat", "l.txt"), code=2)
    np.save("x.npy", np.zeros(NHWC, np.float32))
    assert command("run", model, "x.npy", "--json")["boxes"][0]["box"] == [0.375, 0.25, 0.625, 0.75]


@pytest.mark.parametrize(
    ("shape", "fields", "photo_value", "border"),
    [
        (NHWC, {}, 1, 114 / 255),
        (NCHW, {}, 1, 114 / 255),
        ((1, 32, 64, 1), {}, 1, 114 / 255),
        (NHWC, {"dtype": "int8", "quantization": Quantization((1 / 255,), (-128,))}, 127, -14),
        (NHWC, {"dtype": "int8", "quantization": Quantization((0.01,), (0,))}, 100, 45),
    ],
)
def test_the_photo_is_letterboxed_from_0_to_1(seen, shape, fields, photo_value, border):
    given = seen(exported(echo(*shape, **fields)), "x.png").reshape(shape)
    columns = given if shape == NCHW else given.transpose(0, 3, 1, 2)
    assert np.allclose(columns, [border] * 16 + [photo_value] * 32 + [border] * 16)


def test_a_tall_input_has_borders_above_and_below(command, save):
    model = exported(giving(listed([[8, 24, 40, 40, 0.9, 1]]), shape=(1, 64, 32, 3)))
    assert "left 80, top 80, right 320, bottom 240" in command("run", save(model), "x.png")


def test_a_classifier_sees_the_middle_of_the_photo(command, save):
    picture = Image.new("RGB", (200, 20), "red")
    picture.paste((0, 204, 0), (70, 0, 130, 20))
    picture.save("x.png")
    model = ModelBuilder()
    model.output(model.op("MEAN", model.input((1, 8, 8, 3)), [1, 2]))
    content = exported(model, "classify", names={0: "red", 1: "green", 2: "blue"})
    assert command("run", save(content), "x.png", "--top", 1) == "0.8000  green (1)\n"


def test_a_semantic_segmenter_has_its_names(command, save):
    scores = np.zeros((1, 2, 32, 64))
    scores[0, 1, :, 48:] = 1
    model = exported(giving(scores, shape=NCHW), "semantic")
    assert command("run", save(model), "x.png") == " 75.0%  cat (0)\n 25.0%  dog (1)\n"


def test_depths_are_a_picture_and_no_mask(command, save):
    depths = np.broadcast_to(np.arange(64) + 1, (1, 1, 32, 64))
    model = exported(giving(depths, shape=NCHW), "depth", names={0: "depth"})
    assert "segments" not in command("run", save(model), "x.png", "--json", "--output", "out.png")
    with Image.open("out.png") as drawn:
        assert [drawn.getpixel((x, 9)) for x in (0, 21, 63)] == [0, 85, 255]


@pytest.mark.parametrize("shape", [NHWC, NCHW])
@pytest.mark.parametrize("head", [raw([[*RAW[0], -1, 0, 2]]), listed([[*LISTED[0], -1, 0, 2]])])
def test_a_mask_is_mixed_from_prototypes_and_kept_in_its_box(command, save, head, shape):
    prototypes = np.ones((1, 8, 16, 3))
    prototypes[:, :, :8, 2] = 0  # which leaves the right half
    outputs = (head, prototypes.transpose(0, 3, 1, 2)) if shape == NCHW else (prototypes, head)
    model = save(exported(giving(*outputs, shape=shape), "segment"))
    output = command("run", model, "x.png", "--output", "out.png")
    assert output == "0.9000  dog (1)  left 80, top 80, right 240, bottom 240  mask 12.5%\n"
    with Image.open("out.png") as drawn:
        assert [drawn.getpixel((x, 200)) == WHITE for x in (120, 200, 280)] == [True, False, True]
    assert "no box" in command("run", model, "x.png", "--threshold", 1, "--output", "out.png")


@pytest.mark.parametrize("units", [1, np.array([64, 32, 1] * 2)])
def test_a_pose_has_its_keypoints_in_either_unit(command, save, units):
    head = raw([[*RAW[0], *np.array([28, 20, 1, 36, 20, 0.25]) / units]])
    model = save(exported(giving(head), "pose", kpt_shape=[2, 3]))
    (found,) = command("run", model, "x.png", "--json", "--output", "out.png")["boxes"]
    assert found["box"] == [80, 80, 240, 240]
    assert found["keypoints"] == [[120, 200, 1], [200, 200, 0.25]]
    with Image.open("out.png") as drawn:
        assert [drawn.getpixel((x, 200)) for x in (120, 200)] == [colour_of(1), WHITE]


def test_rotated_boxes_are_compared_and_drawn_as_they_lie(command, save):
    angle = np.arctan2(3, 4)
    best, twin, crossing = ([32, 16, 20, 5, 0, score] for score in (0.9, 0.8, 0.7))
    heads = (
        raw([[*best, angle], [*twin, angle + 0.02], [*crossing, -angle]]),
        listed([[*best[:4], 0.9, 1, angle], [*crossing[:4], 0.7, 1, -angle]]),
    )
    for head in heads:
        model = save(exported(giving(head), "obb"))
        boxes = command("run", model, "x.png", "--json", "--output", "out.png")["boxes"]
        assert [round(each["score"], 2) for each in boxes] == [0.9, 0.7]
        assert boxes[0]["corners"] == [[95, 80], [255, 200], [225, 240], [65, 120]]
        assert boxes[0]["box"] == [65, 80, 255, 240]
        with Image.open("out.png") as drawn:
            assert [drawn.getpixel((x, 220)) for x in (240, 65)] == [colour_of(1), WHITE]


def test_names_stay_text(command, save):
    names = {0: 7, 1: "[red]\x1b[31m{0}\nchien\ud800" + "x" * 1_000_001}
    model = save(exported(giving(raw(RAW)), names=names))
    first, second = command("run", model, "x.png", "--output", "out.png").splitlines()
    assert first.startswith("0.9000  [red]\\x1b[31m{0} chien\\ud800x") and "  7 (0)" in second


def test_rows_that_are_not_numbers_are_dropped(command, save):
    rows = [*LISTED, [np.inf, 0, np.inf, 9, 1, 0], [0, 0, 9, 9, np.nan, 0]]
    assert command("run", save(exported(giving(listed(rows)))), "x.png") == FOUND


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (json.dumps(record())[:-9], "metadata.json cannot be parsed"),
        ("[" * 100_000 + "Ultralytics", "cannot be parsed"),
        (json.dumps(record(names=None)), "no class names"),
        (json.dumps(record(names={0: "cat", 2: "dog"})), "not numbered from 0"),
        (json.dumps(record(task=[])), "its task"),
        (json.dumps(record("pose", kpt_shape=[17])), "how many keypoints"),
        (json.dumps(record(names=["cat"])), "the task 'detect' and 1 classes"),
        (json.dumps(record("obb")), "not a known YOLO head"),
    ],
    ids=range(8),
)
def test_a_record_that_is_damaged_or_does_not_fit(command, save, text, cause):
    model = save(with_member(giving(raw(RAW)), text))
    output = command("run", model, "x.png")
    assert cause in output and "float32 [1, 6, 42]" in output
    assert "nothing to draw" in command("run", model, "x.png", "--output", "out.png", code=2)


def test_a_record_that_cannot_be_unpacked(command, save):
    content = bytearray(exported(giving(raw(RAW))))
    content[content.index(b"metadata.json") + 30] ^= 255
    assert "cannot be unpacked" in command("run", save(bytes(content)), "x.png")


def test_another_makers_record_changes_nothing(seen):
    model = with_member(echo(1, 2, 4, 3), json.dumps({"names": ["cat"]}))
    Image.new("RGB", (4, 4)).save("x.png")
    assert seen(model, "x.png").tolist() == [-1] * 24
