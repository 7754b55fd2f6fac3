"""What is known of the classes and functions that pickles name. Only `HARMLESS` can make a file safe."""

from functools import cache

from nnconvert._model.dtype import BY_NAME, BY_TORCH_STORAGE


def _names(by_module: dict[str, str]) -> set[str]:
    """Each name of each module. Keys list modules and values names; a * stands for 1, 2 and 3."""
    return {
        f"{module}.{name.replace('*', rank)}"
        for modules, names in by_module.items()
        for module in modules.split()
        for name in names.split()
        for rank in ("123" if "*" in name else "1")
    }


_TYPED = " ".join(f"{name}Storage {name}Tensor" for name in BY_TORCH_STORAGE)
# Whatever their arguments, these only make values, or call what the pickle has to name as well.
_DATA = {
    "builtins": "bool bytearray bytes complex dict float frozenset int list long object range set slice str tuple "
    "unicode xrange Ellipsis",
    "collections": "Counter OrderedDict defaultdict deque",
    "copyreg": "_reconstructor __newobj__",
    "_codecs": "encode",
    "argparse": "Namespace",
    "types": "SimpleNamespace",
    "datetime": "date datetime time timedelta timezone",
    "decimal": "Decimal",
    "fractions": "Fraction",
    "uuid": "UUID",
    "pathlib pathlib._local": "Path PosixPath WindowsPath PurePath PurePosixPath PureWindowsPath",
    "numpy": "dtype ndarray",
    "numpy.core.multiarray numpy._core.multiarray": "_reconstruct scalar",
    "numpy.core.numeric numpy._core.numeric": "_frombuffer",
    "ml_dtypes": " ".join(name for name in BY_NAME if name.startswith(("bfloat", "float8"))),
    "torch": f"{' '.join(BY_NAME)} {_TYPED} Size Tensor device per_channel_affine per_tensor_affine",
    "torch.cuda": _TYPED,
    "torch.storage": "TypedStorage UntypedStorage _TypedStorage _UntypedStorage",
    "torch._utils": "_rebuild_tensor _rebuild_tensor_v2 _rebuild_tensor_v3 _rebuild_qtensor _rebuild_sparse_tensor "
    "_rebuild_sparse_csr_tensor _rebuild_parameter _rebuild_parameter_v2 _rebuild_parameter_with_state "
    "_rebuild_meta_tensor_no_storage _rebuild_nested_tensor _rebuild_xla_tensor _rebuild_device_tensor_from_numpy "
    "_rebuild_device_tensor_from_cpu_tensor",
    "torch._tensor torch.tensor": "_rebuild_from_type _rebuild_from_type_v2",
    "torch.jit._pickle": "build_boollist build_doublelist build_intlist build_tensorlist build_tensor_from_id "
    "restore_type_tag",
    "torch.nn.parameter": "Parameter",
    "torch.autograd.variable": "Variable",
    "torch.serialization": "_get_layout",
    "torch.torch_version": "TorchVersion",
    "torch.distributed.checkpoint.filesystem": "_StorageInfo",
    "torch.distributed.checkpoint.metadata": "BytesStorageMetadata ChunkStorageMetadata Metadata MetadataIndex "
    "StorageMeta TensorProperties TensorStorageMetadata _MEM_FORMAT_ENCODING",
    "torch.nn.backends.thnn": "_get_thnn_function_backend",
    "torch.nn.functional": "gelu relu",
    "torch._C._nn": "gelu",
}
# torch's own layers, by their module in torch.nn.modules. They hold tensors and settings, and compute with them.
_LAYERS = {
    "activation": "CELU ELU GELU GLU Hardshrink Hardsigmoid Hardswish Hardtanh LeakyReLU LogSigmoid LogSoftmax Mish "
    "MultiheadAttention PReLU RReLU ReLU ReLU6 SELU SiLU Sigmoid Softmax Softmax2d Softmin Softplus Softshrink "
    "Softsign Tanh Tanhshrink Threshold",
    "batchnorm": "BatchNorm*d SyncBatchNorm",
    "channelshuffle": "ChannelShuffle",
    "container": "ModuleDict ModuleList ParameterDict ParameterList Sequential",
    "conv": "Conv*d ConvTranspose*d",
    "distance": "CosineSimilarity PairwiseDistance",
    "dropout": "AlphaDropout Dropout Dropout*d FeatureAlphaDropout",
    "flatten": "Flatten Unflatten",
    "fold": "Fold Unfold",
    "instancenorm": "InstanceNorm*d",
    "linear": "Bilinear Identity Linear _LinearWithBias NonDynamicallyQuantizableLinear",
    "loss": "BCELoss BCEWithLogitsLoss CTCLoss CrossEntropyLoss HuberLoss KLDivLoss L1Loss MSELoss NLLLoss "
    "SmoothL1Loss",
    "module": "Module",
    "normalization": "CrossMapLRN2d GroupNorm LayerNorm LocalResponseNorm RMSNorm",
    "padding": "CircularPad*d ConstantPad*d ReflectionPad*d ReplicationPad*d ZeroPad*d",
    "pixelshuffle": "PixelShuffle PixelUnshuffle",
    "pooling": "AdaptiveAvgPool*d AdaptiveMaxPool*d AvgPool*d FractionalMaxPool2d FractionalMaxPool3d LPPool*d "
    "MaxPool*d MaxUnpool*d",
    "rnn": "GRU GRUCell LSTM LSTMCell RNN RNNCell",
    "sparse": "Embedding EmbeddingBag",
    "transformer": "Transformer TransformerDecoder TransformerDecoderLayer TransformerEncoder TransformerEncoderLayer",
    "upsampling": "Upsample UpsamplingBilinear2d UpsamplingNearest2d",
}
HARMLESS = _names(_DATA | {f"torch.nn.modules.{module}": names for module, names in _LAYERS.items()}) | {
    "torch.nn.parallel.data_parallel.DataParallel"
}

# These only tell `dangerous` from `unknown`. A module or class that stands here stands for all that is in it.
_EFFECTS = {
    "runs programs": {
        "os posix nt": "system popen fork forkpty kill killpg abort _exit startfile posix_spawn posix_spawnp execl "
        "execle execlp execlpe execv execve execvp execvpe spawnl spawnle spawnlp spawnlpe spawnv spawnve spawnvp "
        "spawnvpe",
        "subprocess": "Popen call check_call check_output getoutput getstatusoutput run",
        "platform": "popen",
        "asyncio": "subprocess unix_events create_subprocess_exec create_subprocess_shell",
        "commands": "getoutput getstatusoutput",
        "": "popen2 pty _posixsubprocess _winapi webbrowser ctypes _ctypes pip ensurepip venv",
        "multiprocessing": "Process Pool context.Process util.spawnv_passfds",
        "torch.utils": "collect_env cpp_extension bottleneck",
    },
    "reaches files or the system": {
        "os posix nt": "open fdopen read write mkdir makedirs remove unlink rmdir removedirs rename renames replace "
        "link symlink chmod chown chdir chroot truncate utime mkfifo mknod dup2 listdir scandir walk getenv putenv "
        "unsetenv environ setuid",
        "builtins io _io codecs gzip bz2 lzma tarfile dbm": "open",
        "io _io": "FileIO open_code",
        "builtins": "file exit quit",
        "sys": "exit modules",
        "": "shutil tempfile shelve fileinput linecache winreg",
        "zipfile": "ZipFile",
        "logging": "FileHandler",
        "sqlite3 _sqlite3": "connect Connection",
        "numpy": "save savez savez_compressed savetxt fromfile memmap",
        "torch torch.serialization": "save from_file",
        **dict.fromkeys(
            (f"{module}.{kind}Path" for module in ("pathlib", "pathlib._local") for kind in ("", "Posix", "Windows")),
            "touch mkdir open read_bytes read_text write_bytes write_text unlink rmdir rename replace chmod "
            "symlink_to hardlink_to",
        ),
    },
    "uses the network": {
        "socket _socket": "socket create_connection create_server getaddrinfo gethostbyname",
        "": "ssl httplib urllib2 ftplib smtplib poplib imaplib telnetlib xmlrpc requests httpx urllib3 aiohttp",
        "http": "client server",
        "urllib": "request urlopen urlretrieve",
        "torch": "hub",
    },
    "evaluates code": {
        "builtins": "eval exec execfile compile apply breakpoint __import__",
        "": "runpy codeop pdb bdb timeit cProfile pydoc imp zipimport",
        "code": "InteractiveConsole InteractiveInterpreter interact",  # a project may have modules of these names
        "profile trace": "Profile Trace run runctx",
        "importlib": "import_module __import__ machinery util _bootstrap _bootstrap_external",
        "pkgutil": "resolve_name",
        "pickle _pickle cPickle marshal dill dill._dill cloudpickle joblib": "load loads Unpickler",
        "torch torch.serialization torch.jit torch.jit._serialization numpy": "load",
        "pandas pandas.io.pickle": "read_pickle",
        "yaml": "load unsafe_load",
        "numpy.testing._private.utils": "runstring",
        "sympy sympy.core.sympify": "sympify",
    },
}
# Other modules hold these under their own names, so that `glob.os.system` is `os.system`.
_OFTEN_IMPORTED = ("os", "sys", "subprocess", "builtins", "pickle", "importlib", "shutil")
_MOST_PARTS = 5  # of a name in that table


def effect_of(name: str) -> str | None:
    """What a dangerous class or function does; None for any other."""
    parts = name.split(".")
    starts = [at for at, part in enumerate(parts) if at == 0 or part in _OFTEN_IMPORTED]
    owners = (".".join(parts[at : at + length]) for at in starts for length in range(1, _MOST_PARTS + 1))
    return next(filter(None, map(_effects().get, owners)), None)


@cache
def _effects() -> dict[str, str]:
    return {name.lstrip("."): effect for effect, by_module in _EFFECTS.items() for name in _names(by_module)}
