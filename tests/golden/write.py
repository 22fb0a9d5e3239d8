"""Write golden files with a released stdyer: `python tests/golden/write.py tests/golden/format_N`.

Each model's folder holds the model, and `expected.npz` what that release predicted for the simulated data beside it.
"""

import sys
from pathlib import Path

import numpy as np

import stdyer as st

SMALL = {"n_hidden": 16, "n_latent": 8}
MODELS = {
    "stdyer": (st.model.StDyer, "section", {}),
    "srdgn": (st.model.SRDGN, "section", {"n_rounds": 3}),
    "paper": (st.model.StDyer, "section", {"preset": "paper", "rounds": (20, 10, 5), "encoder_layers": (24, 16)}),
    "cohort": (st.model.StDyer, "cohort", {}),
}

if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True)
    tissue = st.datasets.simulate(400, 4, n_sections=4, n_genes=40, depth=60, batch_effect=0.5)
    parts = {"section": tissue[:400].copy(), "cohort": tissue[:1200].copy()}
    query = tissue[1200:].copy()
    query.write_h5ad(folder / "query.h5ad", compression="gzip")
    for name, (kind, part, options) in MODELS.items():
        adata = parts[part].copy()
        kind.setup_anndata(adata, library_key="section" if part == "cohort" else None)
        model = kind(adata, 4, **SMALL | options)
        model.train()
        model.save(folder / name)
        expected = {"probabilities": model.predict(soft=True), "confidence": model.get_confidence()}
        expected |= {"embedding": model.get_latent_representation(), "query_labels": model.predict(query)}
        np.savez_compressed(folder / name / "expected.npz", **expected)

    st.tl.spatial_domains(parts["section"], **SMALL)
    st.tl.spatial_domains(parts["cohort"], 4, library_key="section", **SMALL)
    parts["cohort"].rename_categories("domain", ["L2/3", "tumour", "stroma", "fat"])
    for part, adata in parts.items():
        st.tl.svg_ig(adata, n_genes=10)
        st.tl.domain_shapes(adata)
        adata.write_h5ad(folder / f"{part}.h5ad", compression="gzip")
