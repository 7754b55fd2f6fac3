"""Shared by the tests of `copy`, which work in the current folder."""

import torch


def saved(value, name, **options):
    torch.save(value, name, **options)
    return name


def assert_equal(found, wanted):
    torch.testing.assert_close(dict(found), dict(wanted), rtol=0, atol=0)
