"""Where `--help` lists a command's flags, if that is not the panel that they were declared with."""

_PANELS: dict[str, dict[str, tuple[str, ...]]] = {
    "inspect": {
        "What to list": ("--modules", "--depth", "--params", "--stats", "--hash"),
        "Class source in old PyTorch files": ("--source", "--against"),
    },
    "export": {"ONNX": ("--input-shape", "--take-output", "--output-names", "--device")},
    "shapes": {"A whole model": ("--input-shape", "--take-output")},
    "copy": {"SRC in two files": ("--weights", "--graph")},
    "scaling": {"With --activations": ("--input-shape", "--take-output")},
    "build": {"Which weights": ("--weights",)},
}


def panels_by_flag(command: str | None) -> dict[str, str]:
    return {flag: panel for panel, flags in _PANELS.get(command or "", {}).items() for flag in flags}
