"""The numbers and pictures in a report.

Units are grouped into parts, each of which lies in one domain at every level. So a level only names the parts.
"""

import base64
import io
import math
from typing import Any

import numpy as np
import pandas as pd
import PIL.Image
from matplotlib.colors import to_hex

from stdyer._colors import related_colors
from stdyer._features import Expression
from stdyer._input import Data, Image, Matrix, find_images, get_column, get_labels, read_matrix, read_raw
from stdyer._keys import Keys
from stdyer._outlines import dot_diameter
from stdyer._results import category_colors, current_markers, fit_record
from stdyer._utils import Array, cross_count, group_rows, kd_tree, subsample, varying
from stdyer.tl._cut_domains import related_names
from stdyer.tl._fitted import Fitted
from stdyer.tl._sections import Labelled

_MAX_SHOWN, _MAX_IN_SECTION = 400_000, 150_000
_MAX_GENES, _N_MARKERS, _MARKER_UNITS = 24, 5, 30_000
_MAX_PIXELS, _MAX_SIDE = 12e6, 2000
_N_SEEDS = 12


def page_data(data: Data, labelled: Labelled, key: str) -> dict[str, Any]:
    """What the page's script reads."""
    table, layout, rng = labelled.table, labelled.layout, np.random.default_rng(0)
    parts, levels = _levels(labelled, key)
    sections = [rows[parts[rows] >= 0] for rows in layout.rows()]
    share = min(1, _MAX_SHOWN / sum(min(len(rows), _MAX_IN_SECTION) for rows in sections))
    shown = [subsample(rows, math.ceil(share * min(len(rows), _MAX_IN_SECTION)), rng) for rows in sections]
    has_confidence = Keys(key).confidence in table.obs.columns
    confidence = (
        get_column(table, Keys(key).confidence, "key").to_numpy(float) if has_confidence else np.ones(len(parts))
    )
    layers = {"confidence": confidence} if has_confidence else {}
    kind, genes = _add_markers(labelled, key, parts, levels, np.sort(np.concatenate(shown)))

    about = _about_sections(labelled)

    def section(position: int) -> dict[str, Any]:
        rows, name = shown[position], layout.section_names[position]
        points = layout.coords[rows if len(rows) else layout.sections == position, :2]
        low, span = points.min(axis=0), np.ptp(points, axis=0).max() or 1.0
        side = min(_MAX_SIDE, np.sqrt(_MAX_PIXELS / len(shown)))
        images = find_images(data, table, layout, position)
        return {
            "name": name,
            "about": ", ".join(str(labels[rows[0]]) for labels in about if len(rows)),
            "counts": cross_count(0 * sections[position], parts[sections[position]], (1, parts.max() + 1))[0].tolist(),
            "box": [*low, *points.max(axis=0)],
            "step": span / 65535,
            "scale": labelled.scale.factors[position],
            "radius": dot_diameter(kd_tree(points)) / 2,
            "xy": _packed(((points[: len(rows)] - low) / span * 65535).round().T, "<u2"),
            "parts": _packed(parts[rows], "<u2"),
            "values": [
                _packed(255 * np.nan_to_num(v[rows]).clip(0, 1), "u1") for v in [*layers.values(), *genes.values()]
            ],
            "images": [_picture(image, side / np.sqrt(len(images))) for image in images],
        }

    seeds = []
    for rows in group_rows(parts + 1)[1:]:
        sure = subsample(rows[confidence[rows] >= np.median(confidence[rows])], _N_SEEDS, rng)
        seeds.append([[int(layout.sections[row]), *layout.coords[row, :2]] for row in sure])
    return {
        "levels": levels,
        "start": next(number for number, level in enumerate(levels) if level["is_result"]),
        "sections": [section(position) for position in range(len(shown))],
        "layers": [*layers, *genes],
        "n_layers": len(layers),
        "marker_kind": kind,
        "n_units": sum(map(len, sections)),
        "n_shown": sum(map(len, shown)),
        "unit": labelled.scale.unit,
        "seeds": seeds,
        "frame": {"spatial_key": layout.spatial_key, "library_key": layout.library_key},
    }


def _about_sections(labelled: Labelled) -> list[pd.Categorical]:
    """The first few columns that group the sections, such as donor and condition."""
    table, sections, found = labelled.table, labelled.layout.sections, []
    n_sections = len(labelled.layout.section_names)
    for name in table.obs.columns if n_sections > 2 else []:
        if isinstance((column := get_column(table, name, "obs")).dtype, pd.CategoricalDtype):
            labels = pd.Categorical(column)
            if 1 < len(labels.categories) < n_sections and not len(varying(labels.codes, sections)):
                found.append(labels)
    return found[:3]


def _levels(labelled: Labelled, key: str) -> tuple[Array, list[dict[str, Any]]]:
    """Each unit's part, or -1, and for each level the names, the colours and the domain of each part."""
    table, codes = labelled.table, labelled.labels.codes.astype(np.int64)
    colors = [to_hex(color) for color in category_colors(table, key, labelled.layout)]
    fitted = Fitted.read(table, key) if fit_record(table, key) and Keys(key).probabilities in table.obsm else None
    leaves = np.zeros(len(codes), np.int64)
    if fitted is not None:
        rows, prediction = fitted.prediction(table, key)
        leaves[:] = (n_leaves := len(fitted.tree.parents))  # Units outside a restriction keep their labels.
        leaves[rows] = fitted.tree.leaves(prediction.splits, n_leaves)
    parts, pairs = pd.factorize(pd.Series(leaves * len(colors) + codes, dtype="Int64").mask(codes < 0), sort=True)
    part_leaves, part_codes = np.divmod(pairs.to_numpy(int), len(colors))
    levels = [{"names": labelled.names, "colors": colors, "of_part": part_codes.tolist(), "is_result": True}]
    if fitted is None:
        return parts, levels
    tree, node_codes = fitted.tree, fitted.codes
    node_names, node_colors = np.take([*labelled.names, "?"], node_codes), np.take([*colors, "#808080"], node_codes)
    for n in range(2, n_leaves + 1):
        domains = np.where(part_leaves < n_leaves, np.append(tree.cut(n), 0)[part_leaves], n + part_codes)
        names = [*related_names(list(node_names), tree, n), *labelled.names]
        shades = [*related_colors(list(node_colors), tree.cut(len(node_codes)), tree.cut(n), tree.shares), *colors]
        order = sorted(set(domains), key=lambda domain: (part_codes[domains == domain].min(), domain))
        if len(order) not in [len(level["names"]) for level in levels]:
            level = {"names": [str(names[d]) for d in order], "colors": [str(shades[d]) for d in order]}
            levels.append(level | {"of_part": [order.index(domain) for domain in domains], "is_result": False})
    return parts, sorted(levels, key=lambda level: len(level["names"]))


def _add_markers(
    labelled: Labelled, key: str, parts: Array, levels: list[dict[str, Any]], shown: Array
) -> tuple[str, dict[str, Array]]:
    """Give each level its markers. Returns what they are, and the first few in the `shown` rows, from 0 to 1."""
    table, params = labelled.table, (fit_record(labelled.table, key) or {}).get("params", {})
    if params.get("use_rep") in table.obs.columns:
        matrix = Matrix.of_categories(get_labels(table, params["use_rep"]), "the cell types")
    elif table.n_vars and (table.X is not None or params.get("layer") in table.layers):
        matrix = read_matrix(table, params.get("layer") if params.get("layer") in table.layers else None, None)
    elif table.raw is not None:
        matrix = read_raw(table)
    else:
        return "", {}
    names = np.asarray(matrix.genes if matrix.categories is None else matrix.categories)
    # Every part gets its share of the sample, so that a small domain has markers too.
    members, rng = group_rows(parts + 1)[1:], np.random.default_rng(0)
    sample = np.sort(np.concatenate([subsample(rows, _MARKER_UNITS // len(members) + 20, rng) for rows in members]))
    sampled = Matrix(matrix.rows(sample), matrix.origin, matrix.genes, matrix.log_base)
    sizes, sums, _ = Expression.of(sampled, labelled.layout.sections[sample]).sums(
        np.arange(len(names)), parts[sample], len(members)
    )
    weights = np.array([len(rows) for rows in members], float)
    for level in levels:
        inside = (np.array(level["of_part"]) == np.arange(len(level["names"]))[:, None]) * weights
        means = [
            own / own.sum(axis=1, keepdims=True).clip(1) @ (sums / sizes[:, None]) for own in (inside, weights - inside)
        ]
        scores = (means[0] - means[1]) / np.sqrt(np.abs(means[0]) + np.abs(means[1]) + 0.05)
        best = np.argsort(-scores, axis=1)[:, :_N_MARKERS]
        level["markers"] = [
            names[top[own[top] > 0.2 * own.max()]].tolist() for own, top in zip(scores, best, strict=True)
        ]
    result = next(level for level in levels if level["is_result"])
    for code, genes in current_markers(table, key).items():
        result["markers"][code] = [str(gene) for gene in genes[:_N_MARKERS] if gene in names]
    ranked = [own[rank] for rank in range(_N_MARKERS) for own in result["markers"] if rank < len(own)]
    chosen = list(dict.fromkeys(ranked))[:_MAX_GENES]
    columns = np.array([np.flatnonzero(names == name)[0] for name in chosen], int)
    values = Expression.of(matrix.select(shown), labelled.layout.sections[shown]).values(columns).tocsc()
    layers = {}
    for position, name in enumerate(chosen):
        own, layers[name] = values[:, [position]].toarray().ravel(), np.zeros(len(parts), np.float16)
        layers[name][shown] = (own - own.min()) / ((np.quantile(own, 0.995) - own.min()) or np.ptp(own) or 1)
    return "Marker genes" if matrix.categories is None else "Typical cell types", dict(sorted(layers.items()))


def _packed(values: Array, dtype: str) -> str:
    return base64.b64encode(values.astype(dtype).tobytes()).decode()


def _picture(image: Image, side: float) -> dict[str, Any]:
    """Upright in the units' coordinates, as a JPEG."""
    pixels = image.pixels[..., :3] if image.pixels.ndim == 3 else image.pixels / (np.quantile(image.pixels, 0.995) or 1)
    pixels = pixels if pixels.dtype.kind in "iu" else 255 * pixels
    height, width = pixels.shape[:2]
    corners = (image.to_coords @ [[0, width, 0, width], [0, 0, height, height], [1, 1, 1, 1]])[:2]
    low, size = corners.min(axis=1), np.ptp(corners, axis=1)
    step = size.max() / min(side, max(height, width))
    to_source = np.linalg.inv(image.to_coords) @ [[step, 0, low[0]], [0, step, low[1]], [0, 0, 1]]
    upright = PIL.Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).transform(
        tuple((size / step).round().astype(int).clip(1)),
        PIL.Image.Transform.AFFINE,
        to_source[:2].ravel().tolist(),
        PIL.Image.Resampling.BILINEAR,
    )
    upright.save(file := io.BytesIO(), "jpeg", quality=85)
    url = "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()
    return {"url": url, "x": low[0], "y": low[1], "w": size[0], "h": size[1]}
