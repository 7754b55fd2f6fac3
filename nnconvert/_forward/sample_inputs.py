"""The inputs that a user gives, of which some may be images or folders of them."""

import os
from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path

from nnconvert._forward.images import Images, LevelFlags
from nnconvert._forward.images.files import images_in, is_image
from nnconvert._forward.samples import Block, Input, blocks
from nnconvert._model.checkpoint import Checkpoint
from nnconvert._model.graph import Port


class Inputs:
    def __init__(self, given: Sequence[Input], checkpoint: Checkpoint, flags: LevelFlags, notes: list[str]) -> None:
        self.all: list[Input] = []
        for each in given:
            if not isinstance(each, str | os.PathLike):
                self.all.append(each)
            else:
                self.all += images_in(Path(each), notes) if Path(each).is_dir() else [Path(each)]
        self.files = [each for each in self.all if isinstance(each, Path)]
        self._image_files = set(filter(is_image, self.files))
        self.images = Images(checkpoint, flags, notes) if self._image_files else None

    def count(self, ports: Sequence[Port]) -> int:
        """The number of samples. This also finds a bad array before any long work; images are not decoded yet."""
        arrays = [each for each in self.all if not self.is_image(each)]
        return len(self.all) - len(arrays) + sum(block.count for block in blocks(arrays, ports, []))

    def blocks(self, ports: Sequence[Port], notes: list[str]) -> Iterator[Block]:
        for are_images, group in groupby(self.all, self.is_image):
            if are_images and self.images:
                yield from (self.images.block(each) for each in group if isinstance(each, Path))
            else:
                yield from blocks(list(group), ports, notes)

    def is_image(self, given: Input) -> bool:
        return isinstance(given, Path) and given in self._image_files
