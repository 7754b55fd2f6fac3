"""A run's inputs, of which some may be images or folders of them."""

import os
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import groupby
from pathlib import Path

from nnconvert._forward.samples import Block, Input, blocks, stored_tensors
from nnconvert._model.checkpoint import Contents
from nnconvert._model.graph import Port
from nnconvert._model.tensor import Shape
from nnconvert._ops.run.images import Images, LevelFlags
from nnconvert._ops.run.images.files import images_in, is_image
from nnconvert._ops.run.input_rank import Load, runner_for, runner_for_images
from nnconvert._ops.run.runner import BatchRunner


class Inputs:
    def __init__(self, given: Sequence[Input], contents: Contents, flags: LevelFlags, notes: list[str]) -> None:
        self.all: list[Input] = []
        for each in given:
            if not isinstance(each, str | os.PathLike):
                self.all.append(each)
            else:
                self.all += images_in(Path(each), notes) if Path(each).is_dir() else [Path(each)]
        self.files = [each for each in self.all if isinstance(each, Path)]
        self._image_files = set(filter(is_image, self.files))
        self.images = Images(contents, flags, notes) if self._image_files else None

    def runner(self, load: Load, typed: list[Shape] | None, batch_size: int) -> BatchRunner:
        """The model at the shapes that were typed, or that suit the first input. Images are then made to fit it."""
        first = self.all[0]
        if typed:
            runner = load(typed)
        elif self.images and isinstance(first, Path) and self._is_image(first):
            runner = runner_for_images(load, partial(self.images.shape_of, first))
        else:
            runner = runner_for(load, [tensor.shape for tensor in (stored_tensors(first) or {}).values()], batch_size)
        if self.images:
            self.images.fit(runner.ports, typed[0] if typed else None, runner.can_export_again)
        return runner

    def count(self, ports: Sequence[Port]) -> int:
        """The number of samples. This also finds a bad array before any long work; images are not decoded yet."""
        arrays = [each for each in self.all if not self._is_image(each)]
        return len(self.all) - len(arrays) + sum(block.count for block in blocks(arrays, ports, []))

    def blocks(self, ports: Sequence[Port], notes: list[str]) -> Iterator[Block]:
        for are_images, group in groupby(self.all, self._is_image):
            if are_images and self.images:
                yield from (self.images.block(each) for each in group if isinstance(each, Path))
            else:
                yield from blocks(list(group), ports, notes)

    def _is_image(self, given: Input) -> bool:
        return isinstance(given, Path) and given in self._image_files
