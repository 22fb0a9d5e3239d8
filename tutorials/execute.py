"""Execute every tutorial in a scratch folder. With `--write`, keep the new outputs."""

import os
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import nbformat
from nbclient import NotebookClient

# The notebooks must find this environment's `python` and `stdyer`.
os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"

for path in sorted(Path(__file__).parent.glob("*.ipynb")):
    notebook = nbformat.read(path, as_version=4)
    with TemporaryDirectory() as folder:
        NotebookClient(notebook, timeout=900, record_timing=False, coalesce_streams=True).execute(cwd=folder)
    if "--write" in sys.argv:
        for cell in notebook.cells:
            # A progress bar leaves only its last, blanked line, which is of no use on a page.
            for output in cell.get("outputs", []):
                if output.output_type == "stream":
                    lines = (line.rsplit("\r")[-1] for line in output.text.replace("\r\n", "\n").split("\n"))
                    output.text = "".join(f"{line}\n" for line in lines if line.strip() and "training:" not in line)
        nbformat.write(notebook, path)
    print(f"{path.name} ran")
