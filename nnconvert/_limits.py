"""Every limit on what a file may ask of us. Each is set well above what real models need."""

from typing import NamedTuple

from nnconvert._errors import LimitError


class Limit(NamedTuple):
    most: int
    what: str

    def check(self, found: int) -> None:
        if found > self.most:
            raise LimitError(f"too many {self.what}: more than nnconvert's limit of {self.most:,}.")


# A 400-layer nngraph nests 2,000 deep. Parsers keep their own stack, so Python's is no bound.
NESTING = Limit(20_000, "levels of nesting")
# Module trees and keys are walked by recursion, and real ones stay below 30 levels.
TREE_DEPTH = Limit(100, "levels of nested modules or containers")
# A PyTorch file gets more for each storage that it holds, up to TENSORS of them.
RECORDS = Limit(5_000_000, "stored objects")
TENSORS = Limit(1_000_000, "tensors")
# A few shared references can spell 2**60 paths.
PATHS = Limit(500_000, "paths through shared references")
NAME_CHARACTERS = Limit(200_000_000, "characters in the names of all nested values")
KEY_PARTS = Limit(64, "parts in one dictionary key")
RANK = Limit(32, "axes in one tensor")
HEADER_BYTES = Limit(100_000_000, "bytes in a header or index")
# ResNet-1001 as a prototxt has 600 kB.
GRAPH_TEXT_BYTES = Limit(10_000_000, "bytes in a prototxt or cfg")
# Zero strides, sparse layouts and ties let a few bytes declare huge tensors.
EXPANDED_BYTES = Limit(16 << 30, "bytes declared by tensors beyond those that they store")
# Structure is inflated into memory; tensor data is streamed and needs no such limit.
INFLATED_BYTES = Limit(512 << 20, "bytes of inflated structure")
# A whole file in gzip or zip inflates to disk. Zeros and pruned weights compress a thousandfold.
UNPACKED_BYTES = Limit(4 << 30, "bytes unpacked from an archive that is past the next limit")
# Trained weights compress far less, so they may be of any size.
INFLATION = Limit(100, "inflated bytes for each compressed byte")
TAR_MEMBERS = Limit(50_000, "files in a tar archive")
REMOTE_FILES = Limit(10_000, "files under one address, or in one remote folder")
# The safety verdict looks at each file of a folder. Past this it is `unknown`.
FOLDER_FILES = Limit(10_000, "files in a folder whose safety is judged")
WRAPPERS = Limit(3, "archives inside one another")
# Python hashes numbers and tuples predictably, so chosen keys can make a dict quadratic.
KEYS_ALIKE = Limit(64, "dictionary keys with one hash")
INTEGER_BYTES = Limit(1024, "bytes in one integer")
IDENTIFIER = Limit(1000, "characters in the name of a class or a record")
# Shared modules run at each of their places, so a small file can spell a huge graph.
GRAPH_NODES = Limit(100_000, "layers or operators in one graph")
