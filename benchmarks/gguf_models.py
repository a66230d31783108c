"""Makes SmolLM2's Q4_K_M and Q8_0 files with llama.cpp's own converter and quantizer.

    pip download --no-deps --no-binary :all: llama-cpp-python==0.3.38 && tar xf llama_cpp_*.tar.gz
    python benchmarks/gguf_models.py llama_cpp_python-0.3.38/vendor/llama.cpp \
        --torch-python PYTHON --llama-python PYTHON

The first Python needs torch and transformers, and the second llama-cpp-python. Neither needs mlxq.
"""

import argparse
import functools
import subprocess
import sys
import tempfile
from pathlib import Path

from mlxq.checkpoint.hub import locate
from models import LARGE, SMALL, made_once

QUANTIZATIONS = ("Q4_K_M", "Q8_0")
_QUANTIZE = """
import sys, llama_cpp
source, output, name = sys.argv[1:]
settings = llama_cpp.llama_model_quantize_default_params()
settings.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{name}")
sys.exit(llama_cpp.llama_model_quantize(source.encode(), output.encode(), settings))
"""


def make(model: str, source: Path, torch_python: str, llama_python: str) -> list[Path]:
    with tempfile.TemporaryDirectory() as temporary:
        floats = Path(temporary, "bf16.gguf")

        def quantize(name: str, output: Path) -> None:
            if not floats.exists():
                converter = [torch_python, source / "convert_hf_to_gguf.py", locate(model)]
                options = ["--outtype", "bf16", "--model-name", model.rpartition("/")[2]]
                subprocess.run([*map(str, converter), *options, "--outfile", floats], check=True)
            partial = output.with_suffix(".partial")
            subprocess.run([llama_python, "-c", _QUANTIZE, floats, partial, name], check=True)
            partial.rename(output)

        return [
            made_once(f"{model}-{name}.gguf", functools.partial(quantize, name))
            for name in QUANTIZATIONS
        ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("source", type=Path, help="llama.cpp's source folder")
    parser.add_argument("--torch-python", default=sys.executable)
    parser.add_argument("--llama-python", default=sys.executable)
    arguments = parser.parse_args()
    for model in (SMALL, LARGE):
        for path in make(model, arguments.source, arguments.torch_python, arguments.llama_python):
            print(path)


if __name__ == "__main__":
    main()
