"""The report, in a real browser with no network."""

import shutil

import anndata as ad
import numpy as np
import pytest
from helpers import QUICK, as_spatialdata, others_may_warn

import stdyer as st

HOSTILE = "</script><b>"
VIEW = "(name) => Bokeh.documents[0].get_model_by_name(name)"


@pytest.fixture(scope="module")
def browser():
    if shutil.which("chromium") is None:
        pytest.skip("needs chromium")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=["--enable-unsafe-swiftshader"])


@pytest.fixture
def visit(browser):
    """Opens a report, and fails the test on any error in its console or any request beyond the file."""
    context, problems = browser.new_context(offline=True, viewport={"width": 1366, "height": 768}), []

    def open_page(path):
        page = context.new_page()
        page.on("console", lambda message: message.type == "error" and problems.append(message.text))
        page.on("pageerror", lambda error: problems.append(str(error)))
        page.on("request", lambda request: request.url.startswith("http") and problems.append(request.url))
        page.goto(path.as_uri())
        page.wait_for_selector("body[data-ready]")
        return page

    yield open_page
    context.close()
    assert problems == []


def names(page):
    return page.eval_on_selector_all("#domains input", "inputs => inputs.map(input => input.value)")


def lasso(page, corners):
    box = page.locator("#map").bounding_box()
    left, right, bottom, top = page.evaluate(
        f"() => ['x_range', 'y_range'].map(axis => ({VIEW})('map')[axis]).flatMap(range => [range.start, range.end])"
    )
    pixels = (corners - [left, top]) / [right - left, bottom - top] * [box["width"], box["height"]] + [
        box["x"],
        box["y"],
    ]
    page.mouse.move(*pixels[0])
    page.mouse.down()
    for corner in [*pixels[1:], pixels[0]]:
        page.mouse.move(*corner, steps=3)
    page.mouse.up()


def test_a_drawn_region_gets_its_name_in_a_new_fit(visit, stdyer, tmp_path):
    adata = st.datasets.simulate(1500, 4, n_genes=80, rare_share=0.08)
    with others_may_warn():
        adata.write_h5ad(tmp_path / "tissue.h5ad")
    st.tl.spatial_domains(adata, 4, **QUICK)
    adata.obs["domain"] = adata.obs["domain"].cat.rename_categories({"0": HOSTILE})
    st.io.write_report(adata, tmp_path / "report.html", title=HOSTILE)
    page = visit(tmp_path / "report.html")
    assert (page.inner_text("h1"), names(page), page.locator("b").count()) == (HOSTILE, [HOSTILE, "1", "2", "3"], 0)

    page.locator("#level").fill("4")
    st.tl.cut_domains(adata, 6)
    shares = page.eval_on_selector_all(
        "#domains td:nth-child(3)", "cells => cells.map(one => parseFloat(one.innerText))"
    )
    np.testing.assert_allclose(sorted(shares), np.sort(adata.obs["domain_6"].value_counts()) / 15, atol=0.06)
    assert page.evaluate(f"() => new Set(({VIEW})('units').data.value).size") == 6
    for layer in (1, 2, 0):
        page.select_option("#layer", index=layer)
    page.locator("#level").fill("2")
    page.locator("#domains input").nth(1).fill("stroma")

    lesion = np.asarray(adata.obs["truth"] == "D3")
    centre, turns = adata.obsm["spatial"][lesion].mean(axis=0), np.linspace(0, 2 * np.pi, 9)[:-1]
    page.fill("#name", "lesion")
    page.click("#draw")
    lasso(page, centre + 66 * np.column_stack([np.cos(turns), np.sin(turns)]))
    page.wait_for_selector("#undo:enabled")
    with page.expect_download() as download:
        page.click("#save")
    download.value.save_as(tmp_path / "labels.geojson")

    assert stdyer("run", "tissue.h5ad", "-o", "again.h5ad", "--labels", "labels.geojson") == 0
    with others_may_warn():
        again = ad.read_h5ad(tmp_path / "again.h5ad").obs["domain"]
    assert (again[lesion] == "lesion").mean() > 0.9
    expected = adata.obs["domain"].astype(str).replace("1", "stroma")
    assert (again.astype(str) == expected)[~lesion].mean() > 0.93


def test_cohorts_restrictions_and_own_labels_have_reports(visit, tmp_path):
    adata = st.datasets.simulate(500, 4, n_genes=60, n_sections=2)
    adata.obs["section"] = adata.obs["section"].cat.rename_categories(["<i>", "b"])
    st.tl.spatial_domains(adata, 2, library_key="section", restrict_to=("truth", ["D0", "D1"]), **QUICK)
    st.io.write_report(adata, tmp_path / "a.html")
    page = visit(tmp_path / "a.html")
    assert names(page) == ["D0-D1,0", "D0-D1,1", "D2", "D3"]
    page.select_option("#section", "b")
    assert page.locator("#shares td").first.inner_text() == "<i>"
    adata.obs["section"] = adata.obs["section"].cat.rename_categories(["a", "b"])
    st.io.write_report(as_spatialdata(adata), tmp_path / "b.html", key="truth")
    page = visit(tmp_path / "b.html")
    markers = page.locator("#domains td:nth-child(4)").first.inner_text().split(", ")
    assert (adata.var["marker_of"][markers] == "D0").all()
    assert page.locator("#level").is_hidden()
