"""Execute every tutorial in a scratch folder. With `--write`, keep the new outputs."""

import os
import re
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import nbformat
from nbclient import NotebookClient

# Progress bars, and other libraries' warnings with the line of source that they quote.
NOISE = re.compile(r"^.*training:.*\n?|^.*\.py:\d+: \w*Warning.*\n(  .*\n)?|^\[rank\d+\].*\n?", re.MULTILINE)


def tidy(notebook: nbformat.NotebookNode) -> None:
    """Remove output that is of no use on a page."""
    for cell in notebook.cells:
        for output in list(cell.get("outputs", [])):
            if output.output_type == "stream":
                text = NOISE.sub("", re.sub(r"\r\n?", "\n", output.text))
                output.text = "".join(line for line in text.splitlines(keepends=True) if line.strip())
                if not output.text:
                    cell.outputs.remove(output)


if __name__ == "__main__":
    # The notebooks must find this environment's `stdyer` and `torchrun`.
    os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    for path in sorted(Path(__file__).parent.glob("*.ipynb")):
        notebook = nbformat.read(path, as_version=4)
        with TemporaryDirectory() as folder:
            NotebookClient(notebook, timeout=900, record_timing=False, coalesce_streams=True).execute(cwd=folder)
        if "--write" in sys.argv:
            tidy(notebook)
            nbformat.write(notebook, path)
        print(f"{path.name} ran")
