"""Small Keras models that together use each layer and option. They are built by whichever Keras is handed in."""

import numpy as np

MODELS = {}
VOCABULARY = 5


def side_by_side(*shapes, since=(2,), dtype="float32"):
    """Registers a function from Keras, its layers and the inputs to a list of outputs."""

    def register(outputs):
        def build(keras):
            inputs = [keras.Input(shape, dtype=dtype) for shape in shapes]
            return keras.Model(inputs, outputs(keras, keras.layers, *inputs))

        build.since = since
        MODELS[outputs.__name__] = build
        return outputs

    return register


def release(keras):
    return tuple(int(number) for number in keras.__version__.split(".")[:2])


def randomise(model, seed=0):
    rng = np.random.default_rng(seed)
    for weight in model.weights:
        if "float" in str(weight.dtype):
            values = (
                rng.uniform(0.5, 1.5, weight.shape) if "variance" in weight.name else rng.normal(0, 0.4, weight.shape)
            )
            weight.assign(np.asarray(values, "float32"))
    for layer in model.layers:
        getattr(layer, "finalize_state", int)()  # Normalization caches its statistics
    return model


def example(model, batch=3, free=7):
    """Token 0 comes first, last and in the middle, and fills the last sample."""
    rng, arrays = np.random.default_rng(1), []
    for port in model.inputs:
        shape = (batch, *(size or free for size in port.shape[1:]))
        is_tokens = "int" in str(port.dtype)
        arrays.append(rng.integers(1, VOCABULARY, shape, "int32") if is_tokens else rng.normal(size=shape).astype("f"))
        if is_tokens:
            arrays[-1][0, -2:] = arrays[-1][1, :1] = arrays[-1][1, 1 + len(arrays)] = arrays[-1][2:] = 0
    return arrays


def tokens(layers, x, width=4):
    return layers.Embedding(VOCABULARY, width, mask_zero=True)(x)


@side_by_side((None, None, 4))
def convolutions(keras, layers, x):
    return [
        layers.Conv2D(3, (2, 3), strides=(2, 1), padding="same", activation="relu")(x),
        layers.Conv2D(2, 2, dilation_rate=(2, 3), padding="same", use_bias=False)(x),
        layers.Conv2D(4, 3, groups=2, activation=layers.LeakyReLU(0.1))(x),
        layers.DepthwiseConv2D(3, strides=2, padding="same", depth_multiplier=2)(x),
        layers.SeparableConv2D(3, 2, depth_multiplier=3, activation="softmax")(x),
        layers.MaxPooling2D(3, 2, "same")(x),
        layers.MaxPooling2D((2, 3))(x),
        layers.GlobalMaxPooling2D(keepdims=True)(layers.Cropping2D(((1, 0), (0, 2)))(x)),
        layers.GlobalAveragePooling2D()(layers.ZeroPadding2D(((0, 1), (2, 0)))(x)),
    ]


@side_by_side((7, 6, 2))
def average_pooling(keras, layers, x):
    return [layers.AveragePooling2D(size, stride, "same")(x) for size, stride in ((2, 2), (3, 1), (3, 2), (4, 3))]


@side_by_side((4, 3, 2))
def transposed(keras, layers, x):
    windows = [(size, stride, padding) for size in (1, 2, 3, 4) for stride in (2, 3) for padding in ("same", "valid")]
    return [layers.Conv2DTranspose(2, *window)(x) for window in windows]


@side_by_side((4, 3, 2))
def output_padding(keras, layers, x):
    windows = [(3, 2, "same", 1), (3, 2, "same", 0), (3, 3, "valid", 2), (5, 3, "same", 1)]
    return [layers.Conv2DTranspose(2, k, s, padding, output_padding=p)(x) for k, s, padding, p in windows]


@side_by_side((None, 2), (4, 5, 3, 2))
def other_ranks(keras, layers, line, volume):
    return [
        layers.Conv1D(2, 3, padding="causal", dilation_rate=2)(line),
        layers.SeparableConv1D(2, 2, strides=2, padding="same")(line),
        layers.Conv1DTranspose(2, 3, 2, "same")(line),
        layers.UpSampling1D(3)(layers.Cropping1D((1, 2))(layers.ZeroPadding1D((2, 1))(line))),
        layers.AveragePooling1D(3, 2)(line),
        layers.MaxPooling3D(2, padding="same")(layers.Conv3D(2, 2, padding="same")(volume)),
        layers.Conv3DTranspose(2, 2, 2)(layers.UpSampling3D((1, 2, 3))(volume)),
        layers.GlobalAveragePooling3D()(layers.Cropping3D(1)(layers.ZeroPadding3D((1, 0, 2))(volume))),
    ]


@side_by_side((3, 6, 5), since=(3,))
def channels_first(keras, layers, x):
    first = {"data_format": "channels_first"}
    y = layers.BatchNormalization(axis=1)(layers.Conv2D(2, 3, padding="same", **first)(x))
    y = layers.UpSampling2D(**first)(layers.MaxPooling2D(**first)(layers.ZeroPadding2D((1, 2), **first)(y)))
    return [layers.Dense(2)(layers.Flatten(**first)(y)), layers.GlobalAveragePooling2D(**first)(y)]


@side_by_side((9, 7, 2))
def resizing(keras, layers, x):
    return [
        *(layers.UpSampling2D((3, 7), interpolation=method)(x) for method in ("nearest", "bilinear")),
        *(layers.Resizing(*size, method)(x) for size in ((4, 10), (13, 3)) for method in ("nearest", "bilinear")),
        layers.Resizing(4, 6, crop_to_aspect_ratio=True)(x),
        layers.CenterCrop(4, 4)(x),
        layers.CenterCrop(10, 4)(x),
        layers.RandomRotation(0.2)(layers.RandomFlip()(x)),
    ]


@side_by_side((5, 4, 6))
def norms(keras, layers, x):
    x = layers.Conv2D(6, 1)(x)
    return [
        layers.BatchNormalization(scale=False)(x),
        layers.BatchNormalization(axis=2, center=False)(x),
        *(layers.LayerNormalization(axis)(x) for axis in (-1, 1, [1, 3], [2, 3])),
        *(layers.GroupNormalization(groups, axis)(x) for groups, axis in ((3, -1), (-1, -1), (2, 2))),
        layers.UnitNormalization(axis=[1, 2])(x),
        layers.Normalization()(x),
        layers.Normalization(axis=None, mean=1.0, variance=4.0, invert=True)(x),
        layers.Normalization(axis=1, mean=[1.0, 2, 3, 4, 5], variance=[2.0, 1, 3, 1, 2])(x),
        layers.Rescaling([1.0, 2, 3, 4, 5, 6], -1)(x),
        *(layers.PReLU(shared_axes=axes)(x) for axes in (None, [1, 2], [3])),
        layers.Softmax([2, 3])(x),
    ]


@side_by_side((6,))
def activation_layers(keras, layers, x):
    x = layers.Dense(8)(layers.Rescaling(3)(x))
    names = ["relu", "tanh", "sigmoid", "elu", "selu", "softplus", "softsign", "hard_sigmoid", "swish", "gelu", "mish"]
    if release(keras) >= (3, 10):
        names += ["hard_silu", "celu", "hard_tanh", "hard_shrink", "soft_shrink", "tanh_shrink", "squareplus", "glu"]
        names += ["sparse_plus", "sparse_sigmoid", "sparsemax", "log_sigmoid", "log_softmax", "leaky_relu", "relu6"]
    settings = [(None, 0.1, 0.5), (1.5, 0.2, 0.0), (2.0, 0.0, 0.5), (6.0, 0.0, 0.0), (None, 0.3, 0.0)]
    rectifiers = [layers.ReLU(*each) for each in settings]
    return [layer(x) for layer in (*map(layers.Activation, names), *rectifiers, layers.LeakyReLU(), layers.ELU(0.5))]


@side_by_side((3, 4), (4,), (3, 2, 4))
def merges(keras, layers, x, row, block):
    other = layers.Dense(4)(x)
    kinds = (layers.Add, layers.Subtract, layers.Multiply, layers.Average, layers.Maximum, layers.Minimum)
    return [
        *(kind()([x, row]) for kind in kinds),
        layers.Concatenate(1)([x, layers.RepeatVector(2)(row)]),
        *(layers.Dot(axes, normalize=axes == 1)([x, other]) for axes in (1, -1)),
        layers.Dot((2, 1))([x, row]),
        layers.Dot((3, 2))([block, x]),
        layers.Reshape((-1, 6))(layers.Permute((3, 1, 2))(block)),
        layers.EinsumDense("abc,cde->abde", (None, 2, 3), "tanh", "de")(x),
        layers.EinsumDense("...x,xy->...y", 3)(block),
    ]


@side_by_side((None, 3), (2,))
def recurrent(keras, layers, x, state):
    both = {"return_sequences": True, "return_state": True}
    return [
        *layers.LSTM(2, **both)(x, initial_state=[state, layers.Dense(2)(state)]),
        layers.LSTM(2, "relu", "hard_sigmoid", use_bias=False, go_backwards=True, return_sequences=True)(x),
        layers.LSTM(2, "linear", "hard_sigmoid")(x),
        *layers.GRU(2, "softsign", reset_after=False, **both)(x, initial_state=state),
        layers.GRU(2, "linear", "hard_sigmoid")(x),
        *(layers.SimpleRNN(2, name)(x) for name in ("tanh", "relu", "linear", "hard_sigmoid", "softsign")),
        layers.RNN(layers.GRUCell(2))(x),
        *(layers.Bidirectional(layers.GRU(2, return_sequences=True), mode)(x) for mode in ("sum", "mul", "ave")),
        *layers.Bidirectional(layers.SimpleRNN(2, **both), None)(x, initial_state=[state, state]),
        layers.Bidirectional(layers.LSTM(2), backward_layer=layers.GRU(2, go_backwards=True))(x),
    ]


@side_by_side((3, 2), (3, 4, 5, 2))
def step_by_step(keras, layers, x, frames):
    inner = keras.Sequential([layers.Conv2D(2, 2), layers.BatchNormalization(), layers.Flatten(), layers.Dense(2)])
    return [
        *(kind(2, "selu", return_sequences=True)(x) for kind in (layers.LSTM, layers.GRU, layers.SimpleRNN)),
        layers.GRU(2, "elu", reset_after=False)(x),
        *layers.ConvLSTM2D(2, (2, 3), return_sequences=True, return_state=True)(frames),
        layers.ConvLSTM2D(2, 3, strides=2, padding="same", go_backwards=True)(frames),
        layers.TimeDistributed(inner)(frames),
    ]


@side_by_side((6,), dtype="int32")
def masked_recurrent(keras, layers, words):
    x, both = tokens(layers, words), {"return_sequences": True, "return_state": True}
    state = layers.Dense(2)(layers.GlobalMaxPooling1D()(x))
    return [
        *layers.LSTM(2, **both)(x),
        *layers.GRU(2, go_backwards=True, **both)(x),
        *layers.GRU(2, **both)(x, initial_state=state),
        *layers.LSTM(2, "selu", **both)(x),
        layers.SimpleRNN(2, zero_output_for_mask=True)(x),
        layers.Bidirectional(layers.LSTM(2, return_sequences=True))(x),
        layers.Bidirectional(layers.GRU(2))(x),
        layers.GRU(2)(layers.LSTM(2, return_sequences=True)(x)),
        layers.GRU(2)(layers.Bidirectional(layers.LSTM(2, return_sequences=True))(x)),
        layers.GRU(2)(layers.TimeDistributed(layers.Dense(2))(x)),
    ]


@side_by_side((6,), dtype="int32")
def stacked_masks(keras, layers, words):
    x = layers.Add()([tokens(layers, words), layers.Embedding(VOCABULARY, 4)(words)])
    return [layers.SimpleRNN(2)(x), layers.GRU(2)(layers.SimpleRNN(2, return_sequences=True)(tokens(layers, words)))]


@side_by_side((6,), (6,), dtype="int32")
def travelling_masks(keras, layers, words, others):
    x, y, plain = tokens(layers, words), tokens(layers, others), layers.Embedding(VOCABULARY, 4)(others)
    kinds = (layers.Add, layers.Multiply, layers.Maximum, layers.Average)
    passing = (layers.Dropout(0.5), layers.LayerNormalization(), layers.Rescaling(2.0), layers.Conv1D(4, 1))
    sequences = [
        *(kind()([x, second]) for kind in kinds for second in (y, plain)),
        *(layer(x) for layer in (*passing, keras.Sequential([layers.Dense(4)]))),
        x * 2.0,
        *(layers.Concatenate(axis)([x, y]) for axis in (1, 2)),
        layers.Masking(0.0)(layers.Conv1D(1, 1, activation="relu", use_bias=False)(plain)),
    ]
    return [layers.SimpleRNN(2, return_sequences=True)(each) for each in sequences]


@side_by_side((None, 4), (5, 3), (2, 3, 4))
def attention(keras, layers, x, memory, image):
    keys = layers.Dense(4)(memory)
    outputs = [
        layers.MultiHeadAttention(2, 3)(x, x, use_causal_mask=True),
        *layers.MultiHeadAttention(2, 3, 2, output_shape=(2, 3))(x, memory, keys, return_attention_scores=True),
        layers.MultiHeadAttention(2, 2, use_bias=False)(image, image),
        layers.MultiHeadAttention(2, 2, attention_axes=2)(image, image),
        layers.Attention(use_scale=True)([x, memory, keys]),
        layers.Attention(use_scale=True, score_mode="concat")([x, keys]),
        *layers.AdditiveAttention()([x, x], use_causal_mask=True, return_attention_scores=True),
    ]
    if release(keras) >= (3, 16):
        outputs.append(layers.GroupQueryAttention(2, 4, 2)(x, keys))
        outputs.append(layers.MultiHeadAttention(2, 2, use_gate=True, sliding_window=2)(x, x))
        outputs.append(layers.RMSNormalization()(x))
    return outputs


@side_by_side((6,), (6,), dtype="int32")
def masked_attention(keras, layers, words, others):
    x, y, z = tokens(layers, words), tokens(layers, others), tokens(layers, words)
    return [
        layers.MultiHeadAttention(2, 3, dropout=0.1)(tokens(layers, words), tokens(layers, others)),
        layers.GRU(2)(layers.Add()([x, layers.MultiHeadAttention(2, 3, dropout=0.1)(*[layers.Dropout(0.1)(x)] * 2)])),
        layers.GRU(2)(layers.MultiHeadAttention(2, 3, dropout=0.1)(y, y, use_causal_mask=True)),
        layers.Attention()([tokens(layers, words), tokens(layers, others)], use_causal_mask=True),
        layers.Concatenate()(
            [layers.GRU(2, return_sequences=True)(z), layers.MultiHeadAttention(1, 2, dropout=0.1)(z, z)]
        ),
    ]


@side_by_side((6,), (6,), dtype="int32")
def masked_queries(keras, layers, words, others):
    return [layers.MultiHeadAttention(2, 3)(tokens(layers, words), tokens(layers, others))]


@side_by_side((4,), (4,))
def nested(keras, layers, x, y):
    inner = keras.Input((4,))
    frozen, shared = layers.Dense(4, trainable=False), layers.Dense(4, "tanh")
    deep = keras.Sequential([layers.Dense(4), layers.BatchNormalization(trainable=False), layers.Dense(4)])
    middle = layers.BatchNormalization()(frozen(inner))
    tower = keras.Model(inner, [layers.Dense(4)(deep(middle)), middle])
    first, second = tower(shared(x)), tower(y, training=False)
    return [shared(layers.Add()([first[0], second[1]])), *second]


@side_by_side((4, 4, 3), since=(3, 6))
def application_layers(keras, layers, x):
    from keras.src.applications import convnext, inception_resnet_v2

    y = layers.Conv2D(3, 1)(layers.Pipeline([layers.Rescaling(2.0), layers.RandomFlip()])(x))
    y = convnext.StochasticDepth(0.1)(convnext.LayerScale(1.0, 3)(y))
    return [inception_resnet_v2.CustomScaleLayer(0.2)([x, y])]


@side_by_side((4, 6, 3), since=(3,))
def operators(keras, layers, x):
    ops, y = keras.ops, layers.Conv2D(3, 1)(x)
    return [
        keras.applications.resnet.preprocess_input(x),
        keras.applications.densenet.preprocess_input(y),
        -(y**2) / ops.sqrt(ops.abs(x) + 1) - ops.maximum(y, 0.5),
        ops.where(y > x, ops.exp(y), ops.clip(x, -0.5, 0.5)),
        ops.concatenate(ops.split(y, [1], -1)[::-1], -1),
        ops.stack(ops.split(y, 2, 1), 2),
        y[:, None, ::2, 1:-1, -1],
        ops.squeeze(ops.expand_dims(ops.sum(y, (1, 3)), 1), 1),
        ops.std(y, 2, keepdims=True) + ops.max(y, -1, keepdims=True),
        ops.matmul(y, ops.swapaxes(x, 2, 3)),
        ops.einsum("bhwc,bhvc->bwv", x, y),
        ops.pad(ops.flip(y, 1), [[0, 0], [1, 2], [0, 1], [0, 0]], "reflect"),
        ops.tile(ops.moveaxis(y, 1, -1), [1, 2, 1, 1]),
        ops.argmax(y, -1),
        ops.cast(ops.logical_and(y > 0, x < 0), "float32"),
        ops.softmax(y, 1) + ops.gelu(y) + ops.leaky_relu(y) + ops.normalize(y) + keras.activations.relu(y, 0.1),
        ops.image.resize(y, (5, 4)),
    ]
