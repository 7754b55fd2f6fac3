"""Helpers for comparing what we read with what torch holds, and for repacking torch's zips."""

import zipfile

import torch

from nnconvert._formats.detect import read_contents


def torch_bytes(tensor):
    plain = tensor.int_repr() if tensor.is_quantized else tensor.detach().to_dense()
    flat = torch.empty(plain.numel(), dtype=plain.dtype).copy_(plain.reshape(-1))
    return flat.view(torch.uint8).numpy().tobytes()


def assert_same_tensor(ours, theirs):
    assert (f"torch.{ours.dtype}", ours.shape) == (str(theirs.dtype), tuple(theirs.shape))
    assert ours.read() == torch_bytes(theirs)


def assert_same_state(ours, theirs):
    assert sorted(ours) == sorted(theirs)
    for name, tensor in theirs.items():
        assert_same_tensor(ours[name], tensor)


def saved(value, path, **options):
    """What we find in the file that torch.save makes of `value`."""
    torch.save(value, path, **options)
    return read_contents(path)


def records_of(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def write_zip(path, records, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, data in records.items():
            archive.writestr(zipfile.ZipInfo(name), data, compression)
    return path


def unzipped(path, folder):
    """The archive's top folder. It has no CRCs, so damage to it reaches the parsers."""
    with zipfile.ZipFile(path) as archive:
        archive.extractall(folder)
    return next(folder.iterdir())
