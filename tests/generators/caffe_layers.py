"""Writes fixtures/caffe-layers/ with BVLC Caffe 1.0, from conda-forge. Run it with that Python, which may be 3.6:

python tests/generators/caffe_layers.py

Each net has many outputs, and is recorded at a second size where it takes one.
OpenCV 4 runs the forks' layers: see opencv_layers.py.
"""

import json
from pathlib import Path

import numpy as np

FOLDER = Path(__file__).parents[2] / "fixtures" / "caffe-layers"


def layer(kind, name, bottoms="data", block="", settings="", tops=None):
    blobs = [f'bottom: "{bottom}"' for bottom in bottoms.split()] + [f'top: "{top}"' for top in (tops or name).split()]
    own = f" {block}_param {{ {settings} }}" if block else ""
    return f'layer {{ name: "{name}" type: "{kind}" {" ".join(blobs)}{own} }}'


def conv(name, settings, bottoms="data", kind="Convolution"):
    return layer(kind, name, bottoms, "convolution", settings)


def pool(name, settings):
    return layer("Pooling", name, "data", "pooling", settings)


# Each net's input shapes, of which it declares the first, and its layers.
NETS = {
    "windows": (
        [(1, 4, 9, 8), (2, 4, 7, 10)],
        [
            conv("dilated", "num_output: 2 kernel_size: 3 dilation: 2 dilation: 1 pad: 1 stride: 1 stride: 2"),
            conv("pad_w", "num_output: 2 kernel_size: 2 pad_w: 2 stride: 3"),
            conv("up", "num_output: 2 group: 2 kernel_size: 3 dilation: 2 stride: 2 pad: 3", "pad_w", "Deconvolution"),
            pool("dropped", "kernel_size: 2 stride: 2 pad: 1"),
            pool("dropped_ave", "pool: AVE kernel_size: 3 stride: 3 pad: 2"),
            pool("one_axis_padded", "kernel_h: 3 kernel_w: 1 stride: 3 pad_h: 1 pad_w: 0"),
            layer("LRN", "within", "dilated", "lrn", "norm_region: WITHIN_CHANNEL local_size: 3 k: 4 beta: 0.5"),
            layer("Crop", "cropped", "data dropped", "crop", "offset: 1"),
        ],
    ),
    "shaping": (
        [(2, 6, 2, 4), (1, 6, 3, 2)],
        [
            layer("Slice", "points", "data", "slice", "slice_point: 1 slice_point: 4", "a b c"),
            layer("Slice", "halves", "b", "slice", "axis: -1", "left right"),
            layer("Concat", "joined", "right left", "concat", "concat_dim: 2"),
            layer("Tile", "tiled", "a", "tile", "axis: 2 tiles: 3"),
            layer("Reshape", "inserted", "c", "reshape", "axis: -2 num_axes: 0 shape { dim: 1 }"),
            layer("Reshape", "copied", "data", "reshape", "axis: 1 num_axes: 2 shape { dim: -1 dim: 0 dim: 2 }"),
            layer("Split", "split", "joined", tops="one two"),
            layer("Flatten", "flat", "one", "flatten", "axis: 0 end_axis: -2"),
            layer("ReLU", "in_shared_memory", "flat", tops="flat"),
            layer("TanH", "after", "two"),
        ],
    ),
    "reductions": (
        [(2, 4, 3, 2), (1, 4, 2, 5)],
        [
            layer("Threshold", "ties", "data", "threshold", "threshold: 0.3"),
            layer("ArgMax", "last_of_equals", "ties", "argmax", "axis: 1"),
            layer("ArgMax", "with_values", "data", "argmax", "top_k: 3 out_max_val: true"),
            layer("ArgMax", "values", "data", "argmax", "top_k: 2 axis: -1 out_max_val: true"),
            layer("Reduction", "asum", "data", "reduction", "operation: ASUM axis: 2 coeff: -2"),
            layer("Reduction", "sumsq", "data", "reduction", "operation: SUMSQ axis: -1"),
            layer("Reduction", "mean", "data", "reduction", "operation: MEAN"),
            layer("MVN", "across", "data", "mvn", "across_channels: true eps: 0.5"),
            layer("MVN", "centred", "data", "mvn", "normalize_variance: false"),
            layer("Exp", "exp", "data", "exp", "scale: 0.5 shift: 1"),
            layer("Log", "log", "exp", "log", "base: 10 shift: 2"),
        ],
    ),
    "weighted": (
        [(2, 3, 5, 6)],
        [
            layer("BatchNorm", "bn", "data", "batch_norm", "eps: 0.1"),
            layer("BatchNorm", "never_trained", "data", "batch_norm", "eps: 0.25"),
            layer("Scale", "to_the_end", "bn", "scale", "axis: -2 num_axes: -1 bias_term: true"),
            layer("Reduction", "gate", "data", "reduction", "operation: MEAN axis: 2"),
            layer("Scale", "gated", "data gate", "scale", "axis: 0 bias_term: true"),
            layer("Bias", "shifted", "gated gate", "bias", "axis: 0"),
            layer("PReLU", "shared", "shifted", "prelu", "channel_shared: true"),
            layer("InnerProduct", "transposed", "data", "inner_product", "num_output: 2 axis: -1 transpose: true"),
            layer("SPP", "pyramid", "data", "spp", "pyramid_height: 2 pool: AVE"),
            layer("ArgMax", "index", "gate", "argmax", "axis: 1"),
            layer("Embed", "embedded", "index", "embed", "input_dim: 3 num_output: 2"),
        ],
    ),
}
V1 = """input: "data" input_dim: 1 input_dim: 4 input_dim: 5 input_dim: 4
layers { name: "conv" type: CONVOLUTION bottom: "data" top: "conv" blobs_lr: 0 blobs_lr: 2 weight_decay: 1
  weight_decay: 0 convolution_param { num_output: 4 kernel_size: 2 weight_filler { type: "xavier" } } }
layers { name: "slice" type: SLICE bottom: "conv" top: "a" top: "b" slice_param { slice_dim: 1 } }
layers { name: "abs" type: ABSVAL bottom: "b" top: "abs" }
layers { name: "sum" type: ELTWISE bottom: "a" bottom: "abs" top: "sum" eltwise_param { coeff: 1 coeff: -2 } }
layers { name: "drop" type: POWER bottom: "sum" top: "sum" power_param { scale: 3 } include { phase: TRAIN } }
layers { name: "up" type: DECONVOLUTION bottom: "sum" top: "up" convolution_param { num_output: 1 kernel_size: 2 } }
"""


def prototxt(shape, layers):
    dims = " ".join(f"dim: {size}" for size in shape)
    return "\n".join([layer("Input", "data", "", "input", f"shape {{ {dims} }}"), *layers]) + "\n"


def write_case(folder, text, shapes):
    import caffe

    folder.mkdir(parents=True, exist_ok=True)
    (folder / "model.prototxt").write_text(text)
    net, rng = caffe.Net(str(folder / "model.prototxt"), caffe.TEST), np.random.RandomState(0)
    kinds = {name: each.type for name, each in net.layer_dict.items()}
    for name, blobs in net.params.items():
        for blob in blobs if name != "never_trained" else ():
            blob.data[...] = rng.uniform(*((1, 4) if kinds[name] == "BatchNorm" else (-1, 1)), size=blob.data.shape)
    net.save(str(folder / "model.caffemodel"))
    names = [name for name in net.blobs if name in net.outputs]
    files = {"io": "io.npz", "other_size": "other.npz"} if len(shapes) > 1 else {"io": "io.npz"}
    for index, file in enumerate(files.values()):
        shape = shapes[index]
        x = rng.randn(*shape).astype("float32")
        net.blobs["data"].reshape(*shape)
        outputs = net.forward(data=x.copy())
        np.savez_compressed(folder / file, input0=x, **{f"output{n}": outputs[name] for n, name in enumerate(names)})
    facts = {"file": "model.caffemodel", "written_by": "BVLC Caffe 1.0 (conda-forge), CPU", "output_names": names}
    (folder / "case.json").write_text(json.dumps({**facts, **files}) + "\n")


if __name__ == "__main__":
    for case, (shapes, layers) in NETS.items():
        write_case(FOLDER / case, prototxt(shapes[0], layers), shapes)
    write_case(FOLDER / "v1-prototxt", V1, [(1, 4, 5, 4), (2, 4, 3, 6)])
