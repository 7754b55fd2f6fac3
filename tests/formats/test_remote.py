"""http:// addresses, against servers of our own on loopback."""

import gzip
import io
import json
import random
import shutil
from pathlib import Path

import gguf
import numpy as np
import onnx
import pytest
import torch
from safetensors.numpy import load_file, save

import nnconvert
from nnconvert._formats.remote import client, open_address, ranges
from nnconvert._model.address import as_path
from tests.support.cases import FIXTURES
from tests.support.loopback import Reply, ranged, running

WEIGHTS = {f"layers.{n}.weight": np.random.default_rng(n).random((64, 128), "float32") for n in range(300)}
FILE = save(WEIGHTS)


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(client, "sleep", lambda _: None)
    with running() as server:
        server.files["m.safetensors"] = FILE
        yield server


@pytest.fixture
def other():
    with running() as server:
        yield server


def torch_file(**options):
    buffer = io.BytesIO()
    torch.save({name: torch.from_numpy(array) for name, array in WEIGHTS.items()}, buffer, **options)
    return buffer.getvalue()


def legacy_file():
    return torch_file(_use_new_zipfile_serialization=False)


def gguf_file():
    writer = gguf.GGUFWriter("local.gguf", "llama")
    writer.add_array("tokens", [f"token{number}" for number in range(5000)])
    for name, array in WEIGHTS.items():
        writer.add_tensor(name, array)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return Path("local.gguf").read_bytes()


def assert_exports(cli, address):
    code, _, err = cli("export", address, "-o", "out.safetensors")
    assert code == 0, err
    np.testing.assert_equal(load_file("out.safetensors"), WEIGHTS)


def assert_refused(cli, address, words):
    code, _, err = cli("export", address, "-o", "out.safetensors")
    assert (code, err.count("error:")) == (2, 1)
    assert words in " ".join(err.split())
    assert not Path("out.safetensors").exists()
    return err


@pytest.mark.parametrize("make", [lambda: FILE, torch_file, legacy_file, gguf_file])
def test_listing_takes_a_few_small_requests_and_exporting_each_byte_once(cli, server, make):
    data = server.files["m"] = make()
    listed = json.loads(cli("inspect", f"{server.url}/m", "--json").out)
    assert (listed["file"], listed["bytes"], listed["parameters"]) == (f"{server.url}/m", len(data), 300 * 64 * 128)
    assert len(server.requests) <= 4
    assert server.sent < 0.03 * len(data)
    server.requests, server.sent = [], 0
    assert_exports(cli, f"{server.url}/m")
    assert len(server.requests) <= 12 or make is legacy_file  # which orders its storages by their memory addresses
    assert server.sent == len(data)


def test_one_tensor_takes_little_more_than_its_own_bytes(server):
    tensor = nnconvert.open(f"{server.url}/m.safetensors").tensors["layers.150.weight"]
    assert tensor.read() == WEIGHTS["layers.150.weight"].tobytes()
    assert server.sent < 100_000


def test_any_range_has_the_files_bytes_however_little_is_kept(server, monkeypatch):
    monkeypatch.setattr(ranges, "_MOST_KEPT_BLOCKS", 3)
    monkeypatch.setattr(ranges, "_MOST_REQUEST_BYTES", 1 << 19)
    source, rng = open_address(as_path(f"{server.url}/m.safetensors")), random.Random(0)
    for _ in range(40):
        start = rng.choice([rng.randrange(len(FILE)), len(FILE) - rng.randrange(20_000)])
        length = min(rng.randrange(1 << rng.randrange(23)), len(FILE) - start)
        chunks = list(source.chunks(start, length))
        assert b"".join(chunks) == FILE[start : start + length]
        assert all(len(chunk) == 1 << 20 for chunk in chunks[:-1])


def test_an_old_pytorch_file_whose_pickle_is_long(server):
    buffer, notes = io.BytesIO(), [f"line {number}" for number in range(20_000)]
    torch.save({"notes": notes, "w": torch.ones(1 << 20)}, buffer, _use_new_zipfile_serialization=False)
    server.files["m"] = buffer.getvalue()
    checkpoint = nnconvert.open(f"{server.url}/m")
    assert checkpoint.contents.root["notes"] == notes
    assert server.sent < len(server.files["m"]) / 2
    assert checkpoint.tensors["w"].read() == np.ones(1 << 20, "float32").tobytes()


def test_a_model_in_an_archive(cli, server):
    server.files["m"] = gzip.compress(FILE, 0)
    assert_exports(cli, f"{server.url}/m")


def test_a_zip_member_that_is_out_of_place_is_found_when_it_is_read(cli, server):
    data = torch_file()
    at = data.index(b"PK\x03\x04", len(data) // 2)
    server.files["m"] = data[:at] + b"XX" + data[at + 2 :]
    assert_refused(cli, f"{server.url}/m", "out of place")


@pytest.mark.parametrize(
    "line",
    [
        "inspect {} --stats --html page.html",
        "export {} --onnx --no-verify",
        "shapes {}",
        "diff {} model.pth",
        "copy model.pth {} -o new.pth",
        "scaling {}",
        "run {} digits.txt",
    ],
)
def test_commands_take_an_address_and_never_show_its_credentials(cli, server, line):
    shutil.copytree(FIXTURES / "demo", ".", dirs_exist_ok=True)
    server.files["a/net.pth"] = Path("model.pth").read_bytes()
    before = set(Path().iterdir())
    code, out, err = cli(*line.format(server.url.replace("//", "//me:s3cret@") + "/a/net.pth?sig=s3cret").split())
    assert code == 0, err
    assert b"s3cret" not in b"".join([(out + err).encode(), *map(Path.read_bytes, set(Path().iterdir()) - before)])
    assert {(r.path, r.headers["authorization"]) for r in server.requests} == {
        ("/a/net.pth?sig=s3cret", "Basic bWU6czNjcmV0")
    }


def test_the_default_output_is_here_and_a_printed_command_has_the_address(cli, server):
    address = f"{server.url}/m.safetensors?download=true"
    assert cli("export", f"{address}&X-Amz-Signature=abc", "--npz").code == 0
    assert [path.name for path in Path().iterdir()] == ["m.npz"]
    assert f"nnconvert export '{address}' --onnx" in cli("export", f"{address}&token=abc", "--onnx").err


def test_an_address_that_went_through_path_still_opens(server):
    assert len(nnconvert.open(Path(f"{server.url}/m.safetensors")).tensors) == 300


@pytest.mark.parametrize(
    "reply",
    [
        lambda _: Reply(200, {}, FILE),
        lambda _: Reply(200, {"Content-Length": None}, FILE, len(FILE)),
        lambda _: Reply(200, {"Content-Encoding": "gzip"}, gzip.compress(FILE, 0)),
    ],
    ids=["plain", "no length", "compressed"],
)
def test_a_server_without_ranges(cli, server, reply):
    server.answer = reply
    assert_exports(cli, f"{server.url}/m")
    assert len(server.requests) <= 8


def test_a_server_that_sends_less_than_the_range(cli, server):
    def capped(request):
        first, last = map(int, request.headers["range"].removeprefix("bytes=").split("-"))
        return ranged(request._replace(headers={"range": f"bytes={first}-{min(last, first + 999_999)}"}), FILE)

    server.answer = capped
    assert_exports(cli, f"{server.url}/m")


def test_a_redirect_gets_no_credentials_and_is_asked_for_again_when_it_expires(cli, server, other):
    server.answer = lambda _: Reply(302, {"Location": f"{other.url}/{len(server.requests)}"})
    other.answer = lambda r: Reply(403, {}) if r.path == "/1" and len(other.requests) > 2 else ranged(r, FILE)
    assert_exports(cli, server.url.replace("//", "//me:s3cret@") + "/m")
    assert len(server.requests) == 2
    assert not any("authorization" in request.headers for request in other.requests)


@pytest.mark.parametrize(
    ("reply", "words", "requests"),
    [
        (Reply(401, {}), "401 Unauthorized", 1),
        (Reply(404, {}), "404 Not Found", 1),
        (Reply(429, {}), "429 Too Many Requests", 3),
        (Reply(429, {"Retry-After": 600}), "in 600 seconds", 1),
        (Reply(302, {"Location": "/m"}), "redirects without end", 21),
        (Reply(200, {}, b"<!DOCTYPE html><html>Sign in</html>"), "web page", 1),
        (Reply(416, {"Content-Range": "bytes */0"}), "empty", 1),
        (Reply(206, {"Content-Range": "bytes 5-9/100"}, b"12345"), "only a part", 2),
        (Reply(200, {}, FILE, 100), "broke off", 3),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_failure_gives_one_error(cli, server, reply, words, requests):
    server.answer = lambda _: reply
    assert f"{server.url}/m:" in assert_refused(cli, f"{server.url}/m", words)
    assert len(server.requests) == requests


def test_a_redirect_to_a_local_file_is_not_followed(cli, server):
    Path("local.safetensors").write_bytes(FILE)
    server.answer = lambda _: Reply(302, {"Location": Path("local.safetensors").absolute().as_uri()})
    assert_refused(cli, f"{server.url}/m", "not followed")


@pytest.mark.parametrize("hitch", [lambda _: Reply(429, {"Retry-After": 1}), lambda sound: sound._replace(cut_after=9)])
def test_a_passing_hitch_is_tried_again(cli, server, hitch):
    server.answer = lambda request: (hitch if len(server.requests) % 2 else lambda sound: sound)(ranged(request, FILE))
    assert_exports(cli, f"{server.url}/m")


@pytest.mark.parametrize("has_ranges", [True, False])
def test_a_file_that_changes_meanwhile(cli, server, has_ranges):
    changed = FILE[:-4] + bytes(4)
    server.answer = lambda request: ranged(
        request if has_ranges else request._replace(headers={}), FILE if len(server.requests) < 3 else changed
    )
    assert_refused(cli, f"{server.url}/m", "changed on the server")


def onnx_file(location):
    weight = onnx.numpy_helper.from_array(np.ones(4, "float32"), "w")
    onnx.external_data_helper.set_external_data(weight, location)
    weight.ClearField("raw_data")
    x, y = (onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [1, 4]) for name in "xy")
    graph = onnx.helper.make_graph([onnx.helper.make_node("Add", ["x", "w"], ["y"])], "g", [x], [y], [weight])
    opsets = [onnx.helper.make_opsetid("", 18)]
    return onnx.helper.make_model(graph, opset_imports=opsets, ir_version=8).SerializeToString()


def index_file(location):
    return json.dumps({"weight_map": {"w": location}}).encode()


def test_side_files_come_from_beside_the_address(cli, server):
    values = np.arange(4, dtype="float32")
    server.files |= {"a/m.json": index_file("b/1 #.st"), "a/b/1 #.st": save({"w": values})}
    server.files |= {"a/m.onnx": onnx_file("w.data"), "a/w.data": values.tobytes()}
    assert nnconvert.open(f"{server.url}/a/m.json").tensors["w"].read() == values.tobytes()
    np.save("x.npy", np.ones((1, 4), "float32"))
    assert cli("run", f"{server.url}/a/m.onnx", "x.npy", "-o", "y.npy").code == 0
    assert np.load("y.npy").ravel().tolist() == [1, 2, 3, 4]


@pytest.mark.parametrize("make", [index_file, onnx_file])
@pytest.mark.parametrize(
    "name", ["{}/w", "//{host}/w", "/w", "../w", "b/../../w", "..\\w", "%2e%2e/w", "..%2fw", "?a=/w", "@{host}/w"]
)
def test_a_name_in_a_file_reaches_nothing_but_a_sibling(cli, server, other, make, name):
    server.files["a/m"] = make(name.format(other.url, host=other.url.removeprefix("http://")))
    server.files["w"] = other.files["w"] = bytes(16) if make is onnx_file else save({"w": np.ones(4, "float32")})
    assert cli("export", f"{server.url}/a/m", "-o", "out.npz").code == 2
    assert other.requests == []
    for request in server.requests:
        assert request.path.startswith("/a/")
        assert not any(mark in request.path.lower() for mark in ("?", "/../", "%2e", "%2f", "\\"))


@pytest.mark.parametrize("make", [index_file, onnx_file])
def test_a_local_file_causes_no_request(cli, server, make):
    Path("m").write_bytes(make(f"{server.url}/m.safetensors"))
    assert cli("export", "m", "-o", "out.npz").code == 2
    assert server.requests == []


def test_an_address_that_is_signed_for_one_file_needs_no_config_beside_it(cli, server):
    server.answer = lambda request: ranged(request, FILE) if request.path.startswith("/model.") else Reply(403, {})
    assert len(nnconvert.inspect(f"{server.url}/model.safetensors?signature=1").tensors) == len(WEIGHTS)
    assert_refused(cli, f"{server.url}/other.safetensors?signature=1", "403 Forbidden")


def test_load_state_takes_an_address_and_never_shows_its_password(server):
    np.testing.assert_equal(
        nnconvert.load_state(f"{server.url}/m.safetensors", "cpu")["layers.0.weight"].numpy(),
        WEIGHTS["layers.0.weight"],
    )
    with pytest.raises(nnconvert.UnreadableError, match="404") as refusal:
        nnconvert.load_state(f"{server.url.replace('//', '//me:secret@')}/absent", "cpu")
    assert "secret" not in str(refusal.value)
