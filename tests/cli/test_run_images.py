"""`run` on images. The models are ONNX files that hand their input on, so the output shows what they were given."""

import json
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto, helper
from PIL import Image

import nnconvert
from nnconvert._forward.images.files import decoded

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 8, 3), "uint8")
ANY_SIZE = ["batch", 3, "height", "width"]


def model(axes=ANY_SIZE, operator="Identity", dtype=TensorProto.FLOAT, output="y"):
    x, y = helper.make_tensor_value_info("x", dtype, axes), helper.make_tensor_value_info(output, dtype, None)
    graph = helper.make_graph([helper.make_node(operator, ["x"], [output])], "g", [x], [y])
    made = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=8)
    onnx.save(onnx.shape_inference.infer_shapes(made), "m.onnx")
    return "m.onnx"


def given(*inputs, axes=ANY_SIZE, **flags):
    return nnconvert.run(model(axes), *inputs, keep=True, **flags).arrays()[0]


@pytest.fixture(autouse=True)
def picture(cli):
    Image.fromarray(PIXELS).save("a.png")


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({}, PIXELS / 255),
        ({"pixel_range": 255}, PIXELS),
        ({"mean": "0.1, 0.2, 0.3", "std": 0.5}, (PIXELS / 255 - [0.1, 0.2, 0.3]) * 2),
        ({"mean": [0.2, 0.4, 0.6], "pixel_range": 255, "bgr": True}, PIXELS[..., ::-1] - [51.0, 102, 153]),
    ],
)
def test_the_flags(flags, expected):
    np.testing.assert_allclose(given("a.png", **flags)[0].transpose(1, 2, 0), expected, atol=1e-5)


def test_a_config_and_a_flag_over_it(cli):
    config = {"size": 4, "resample": 0, "image_mean": 0.5, "image_std": 0.25, "image_processor_type": "ViT"}
    Path("preprocessor_config.json").write_text(json.dumps(config))
    small = np.asarray(Image.fromarray(PIXELS).resize((4, 4), Image.Resampling.NEAREST)).transpose(2, 0, 1)
    np.testing.assert_allclose(given("a.png")[0], small / 255 * 4 - 2, atol=1e-5)
    np.testing.assert_array_equal(given("a.png", pixel_range=255)[0], small)
    assert given("a.png", axes=[1, 3, 5, 7]).shape == (1, 3, 5, 7)
    assert "as preprocessor_config.json says: resized to 4x4" in cli("run", model(), "a.png").err


def test_each_layout():
    image = Image.fromarray(PIXELS)
    grey = np.asarray(image.convert("L").resize((5, 5), Image.Resampling.BILINEAR))
    np.testing.assert_array_equal(given("a.png", axes=["batch", "h", "w", 3], pixel_range=255)[0], PIXELS)
    for axes in ([1, 5, 5], [5, 5, 1], [5, 5], [25]):
        np.testing.assert_array_equal(given("a.png", axes=["batch", *axes], pixel_range=255)[0], grey.reshape(axes))
    whole = nnconvert.run(model([1, 6, 8, 3], dtype=TensorProto.UINT8), "a.png", keep=True)
    np.testing.assert_array_equal(whole.arrays()[0][0], PIXELS)


def test_orientation_palette_alpha_and_16_bits():
    exif = Image.Exif()
    exif[0x0112] = 6  # to be turned clockwise
    Image.fromarray(np.rot90(PIXELS)).save("turned.png", exif=exif)
    palette = Image.fromarray(np.arange(48, dtype="uint8").reshape(6, 8))
    palette.putpalette(PIXELS.tobytes())
    palette.save("palette.gif")
    Image.fromarray(np.dstack([PIXELS, np.tile(np.uint8([0, 255]), (6, 4))])).save("alpha.png")
    deep = np.arange(48, dtype="uint16").reshape(6, 8) * 1001
    Image.fromarray(deep).save("deep.png")
    found = given("turned.png", "palette.gif", "alpha.png", "deep.png").transpose(0, 2, 3, 1)
    over_white = np.where(np.arange(8)[:, None] % 2, PIXELS / 255, 1)
    np.testing.assert_allclose(
        found, [PIXELS / 255, PIXELS / 255, over_white, np.dstack([deep / 65535] * 3)], atol=1e-6
    )


def test_a_folder_gives_its_images_by_name():
    Path("f").mkdir()
    for name, level in [("b.PNG", 2), ("a.bmp", 1), ("._a.png", 3)]:
        Image.new("RGB", (2, 2), (level,) * 3).save(f"f/{name}")
    Path("f/notes.txt").write_text("1 2 3")
    assert given("f", pixel_range=255)[:, 0, 0, 0].tolist() == [1, 2]


def test_a_torch_model_gets_the_size_that_its_layers_need(cli):
    net = torch.nn.Sequential(torch.nn.Conv2d(3, 2, 3), torch.nn.Flatten(), torch.nn.Linear(2 * 6 * 6, 7))
    torch.save(net, "net.pth")
    resized = np.array(Image.fromarray(PIXELS).resize((8, 8), Image.Resampling.BILINEAR))
    scores, indices = net(torch.from_numpy(resized).permute(2, 0, 1)[None] / 255).softmax(1)[0].detach().topk(5)
    (top,) = json.loads(cli("run", "net.pth", "a.png", "--json").out)["top"]
    assert [(found["index"], found["label"]) for found in top] == [(index, None) for index in indices.tolist()]
    np.testing.assert_allclose([found["score"] for found in top], scores, atol=1e-5)


@pytest.mark.parametrize(
    "text",
    [
        "cat\nred fox\ndog\n",
        "\ufeffcat\r\n\r\nred fox \r\ndog",
        'id,name\n2,dog\n0,cat\n1,"red fox"\n',
        "Name;label;note\ndog;2;a\ncat;0;b\nred fox;1;c",
        "1 cat\n2 red fox\n3 dog",
        "{0: 'cat',\n 1: 'red fox',\n 2: 'dog'}",
        '["cat", "red fox", "dog"]',
        '{"dog": 2, "cat": 0, "red fox": 1}',
        '{"2": ["n3", "dog"], "0": ["n1", "cat"], "1": ["n2", "red fox"]}',
    ],
)
def test_label_files(text):
    Path("labels").write_bytes(text.encode())
    (top,) = nnconvert.run(model(["batch", 3]), np.float32([0.25, 0.625, 0.125]), labels="labels").top
    assert [(found.label, found.score) for found in top] == [("red fox", 0.625), ("cat", 0.25), ("dog", 0.125)]


@pytest.mark.parametrize(
    ("config", "output", "expected"),
    [
        ({"id2label": {"1": "b", "0": "a"}}, "y", [("b", 0.75), ("a", 0.25)]),
        ({"label_names": ["a", "b"], "label_descriptions": {"b": "bee"}}, "y", [("bee", 0.75), ("a", 0.25)]),
        ({"label_names": ["a", "b"], "problem_type": "multi_label_classification"}, "y", [("b", 0.75), ("a", 0.5)]),
        ({"id2label": {"0": "a"}}, "y", [(None, 0.75), (None, 0.25)]),
        ({"id2label": {"1": "b", "0": "a"}}, "pooler_output", []),
    ],
)
def test_labels_in_the_config(config, output, expected):
    Path("config.json").write_text(json.dumps(config))
    top = nnconvert.run(model(["batch", 2], output=output), np.log(np.float32([1, 3]))).top
    assert [(found.label, round(found.score, 5)) for classes in top for found in classes] == expected


@pytest.mark.parametrize("axes", [ANY_SIZE, ["batch", "h", "w", 3]])
def test_a_picture_is_written_on_the_scale_of_the_input(cli, axes):
    assert cli("run", model(axes, "Neg"), "a.png", "--mean", "0.5", "--std", "0.5", "--bgr", "-o", "b.png").code == 0
    np.testing.assert_array_equal(Image.open("b.png"), 255 - PIXELS)
    code, _, err = cli("run", "m.onnx", "a.png", "b.png", "-o", "out/c.png")
    assert (code, sorted(path.name for path in Path("out").iterdir())) == (0, ["c-000000-a.png", "c-000001-b.png"])
    assert "past black or white" in err


@pytest.mark.parametrize(
    ("axes", "line", "words"),
    [
        (ANY_SIZE, "cut.png", "cut.png: this image cannot be decoded"),
        (ANY_SIZE, "text.jpg", "text.jpg: this is no image"),
        (ANY_SIZE, "empty", "holds no image"),
        (ANY_SIZE, "a.png --mean 124,117,104", "Divide"),
        (ANY_SIZE, "a.png --std 0", "cannot be 0"),
        (ANY_SIZE, "a.png --pixel-range 2", "1 or 255"),
        (ANY_SIZE, "a.png --labels text.jpg", "one row of scores"),
        (ANY_SIZE, "a.png -o a.png --force", "never replaced"),
        ([1, 1, 4, 4], "a.png --mean 0.1,0.2,0.3", "one number"),
        (["batch", 7], "a.png", "no batch of images"),
        (["batch", 4], "a.png -o b.png", "no picture"),
        (["batch", 4], "a.png --labels text.jpg", "5 labels, and the model gives 4"),
        (["batch", 4], "x.npy --bgr", "are for images"),
    ],
)
def test_refusals(cli, axes, line, words):
    Path("cut.png").write_bytes(Path("a.png").read_bytes()[:100])
    Path("text.jpg").write_text("background\na\nb\nc\nd")
    Path("empty").mkdir()
    np.save("x.npy", np.ones(4))
    code, _, err = cli("run", model(axes), *line.split())
    assert code == 2
    assert words in " ".join(err.split())
    assert not Path("b.png").exists()


@pytest.mark.parametrize("suffix", [".gif", ".avif"])
def test_an_image_that_is_cut_off_anywhere_gives_values_or_an_error(suffix):
    image, path = Image.fromarray(PIXELS), Path(f"b{suffix}")
    image.save(path, save_all=True, append_images=[image.rotate(180)])
    data = path.read_bytes()
    for length in range(1, len(data)):
        path.write_bytes(data[:length] + bytes((len(data) - length) * (suffix == ".avif")))
        with suppress(nnconvert.UnreadableError):
            assert decoded(path, 3, []).mode == "RGB"
