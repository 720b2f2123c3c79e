"""The `export` command: write a packed model's folder for another runtime."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

from ..checkpoint import read_contents
from ..checkpoint.folders import CONFIG_NAME
from ..exporting.writing import check_destination, find_exporter
from ..exporting.writing import export as export_model
from ..utils.errors import located
from ..utils.progress import working
from .terminal import AsJson, show


def export(
    folder: Annotated[
        Path, Argument(metavar="FOLDER", help="What compress, or save_pretrained, wrote.")
    ],
    format: Annotated[
        Literal["onnx", "gguf", "compressed-tensors"],
        Option(case_sensitive=False, help="For ONNX Runtime, for llama.cpp, or for vLLM."),
    ],
    out: Annotated[
        Path,
        Option(metavar="PATH", help="A file for gguf, a folder for the others, or an .onnx file."),
    ],
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace an earlier export at PATH.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Write a compressed model for another runtime, with the same weights."""
    try:
        find_exporter(format)
    except ImportError as error:
        raise ValueError(error.msg) from None
    check_destination(out, format)
    if not overwrite and (out.is_file() or (out.is_dir() and any(out.glob("[!.]*")))):
        raise ValueError(f"{out}: exists already; name another path, or add --overwrite.")
    from .hf_model import quiet_transformers  # slow to import

    with quiet_transformers():
        model = _load_packed(folder)
        with working("Exporting"):
            summary = export_model(model, out, format)
    show(asdict(summary), summary.table(), as_json)


def _load_packed(folder: Path) -> Any:
    """Load a model with the class and the dtype that it was saved with."""
    import transformers

    if not (folder / CONFIG_NAME).is_file():
        raise ValueError(f"{folder}: it is not a folder with a {CONFIG_NAME}, as compress writes.")
    with located(str(folder)):
        try:
            config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
            cls = getattr(transformers, config.architectures[0])
        except Exception as error:  # damaged files raise many kinds
            raise ValueError(f"its config names no model of transformers: {error}") from None
        if not hasattr(config, "quantization_config"):
            raise ValueError("it holds no packed model; run torchsparse-ext compress on it first")
    read_contents(folder)  # refuses a damaged model, or another library's, by name
    return cls.from_pretrained(folder, dtype="auto", trust_remote_code=False)
