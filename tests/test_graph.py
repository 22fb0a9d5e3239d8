import anndata as ad
import numpy as np
import pytest
import squidpy as sq
from helpers import others_may_warn
from hypothesis import given
from hypothesis import strategies as strategy
from scipy.spatial.distance import cdist

from stdyer._graph import Graph, GraphConfig, Neighborhood, Space, _spatial, incoming_edges, order_along_layers, rewire
from stdyer._input import Layout
from stdyer.model import Settings


def layout(points, sections=None):
    sections = np.zeros(len(points), int) if sections is None else sections
    return Layout(points, sections, [str(section) for section in np.unique(sections)])


def space_of(layout, k, **options):
    return Space(layout, k, GraphConfig().gap, **options)


@given(seed=strategy.integers(0, 1000), k=strategy.integers(1, 18), n_axes=strategy.sampled_from([2, 3]))
def test_tiles_give_the_graph_of_one_squidpy_call(seed, k, n_axes):
    points = np.random.default_rng(seed).random((700, n_axes))
    space = space_of(layout(points), k)
    whole = space.table()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_spatial, "TILE_UNITS", 130)
        np.testing.assert_array_equal(space.table(), whole)
    with others_may_warn():
        adata = ad.AnnData(np.zeros((700, 1)), obsm={"spatial": space.coords})
        expected = sq.gr.spatial_neighbors_knn(adata, n_neighs=k, copy=True)[0].toarray() > 0
    rows, slots = np.nonzero(whole >= 0)
    assert expected[rows, whole[rows, slots]].all()
    assert len(rows) > 0.98 * expected.sum()


def test_neighbours_come_nearest_first():
    points = np.random.default_rng(0).random((300, 2))
    space = space_of(layout(points), 8)
    expected = cdist(space.coords, space.coords).argsort(axis=1)[:, 1:9]
    np.testing.assert_array_equal(space.table(), expected)
    np.testing.assert_array_equal(space.nearest(np.arange(300), 8), expected)


def test_no_edges_cross_gaps_or_sections():
    rng = np.random.default_rng(0)
    points = np.vstack([rng.random((400, 2)), rng.random((8, 2)) / 10 + 2, [[50, 50]], rng.random((400, 2))])
    pieces = np.repeat([0, 1, 2, 3], [400, 8, 1, 400])
    table = space_of(layout(points, (pieces == 3).astype(int)), 18).table()
    assert ((pieces[table] == pieces[:, None]) | (table < 0)).all()
    assert (table[408] == -1).all()
    assert ((table[400:408] >= 0).sum(axis=1) == 7).all()


def test_radius_gives_all_units_within_it():
    points = np.random.default_rng(0).random((300, 2))
    table = space_of(layout(points), 18, radius=0.1).table()
    np.testing.assert_array_equal((table >= 0).sum(axis=1), (cdist(points, points) <= 0.1).sum(axis=1) - 1)


def test_a_stack_links_only_adjacent_sections():
    sections = np.repeat(np.arange(4), 200)
    table = space_of(layout(np.random.default_rng(0).random((800, 2)), sections), 18, stack=True).table()
    steps = (sections[table] - sections[:, None])[200:600]
    assert set(np.unique(steps)) == {-1, 0, 1}
    assert np.bincount(steps.ravel() + 1) / 400 == pytest.approx([6, 6, 6], abs=0.6)


@pytest.fixture
def rewiring():
    points = np.random.default_rng(0).random((600, 2))
    sections = np.arange(600) % 2
    candidates = space_of(layout(points, sections), 54).nearest(np.arange(600), 54)
    labels = (points[:, 0] > 0.5).astype(int)

    def apply(rule):
        units, options = np.arange(600), {"n_core": 6, "n_neighbors": 18, "rng": np.random.default_rng(0)}
        return rewire(rule, units, candidates, units, np.eye(2)[labels], sections, **options)

    return apply, candidates, labels, sections


def test_the_dynamic_graph_follows_the_papers_rule(rewiring):
    apply, candidates, labels, sections = rewiring
    table, n_rewired = apply("random"), 0
    for unit, row in enumerate(table):
        assert list(row[:6]) == list(candidates[unit, :6])
        if (labels[candidates[unit, :18]] == labels[unit]).all():
            assert list(row) == list(candidates[unit, :18])
        else:
            n_rewired += 1
            assert (labels[row[6:]] == labels[unit]).all()
            assert (sections[row] == sections[unit]).all()
            assert unit not in row
            assert not set(row) <= set(candidates[unit])
    assert 50 < n_rewired < 300


def test_the_other_rules(rewiring):
    apply, candidates, labels, _ = rewiring
    np.testing.assert_array_equal(apply("fixed"), candidates[:, :18])
    for unit, row in enumerate(apply("nearest")):
        expected = [other for other in candidates[unit, 6:] if other >= 0 and labels[other] == labels[unit]][:12]
        assert list(row[6 : 6 + len(expected)]) == expected
    soft, agrees = apply("soft"), labels[candidates[:, :18]] == labels[:, None]
    assert (soft == candidates[:, :18])[agrees].all()
    assert (labels[soft[:, 6:]] == labels[:, None]).all()


def test_incoming_edges_are_those_of_the_whole_graph():
    rng = np.random.default_rng(0)
    table, units = rng.integers(-1, 50, (50, 5)), np.arange(3, 50, 4)
    replaced = table.copy()
    replaced[units] = rng.integers(-1, 50, (len(units), 5))
    dense = np.zeros((50, 50))
    for unit, row in enumerate(replaced):
        np.add.at(dense[unit], row[row >= 0], 1 / (row >= 0).sum())
    np.testing.assert_allclose(incoming_edges(table, units, replaced[units]).toarray(), dense.T[units], rtol=1e-6)


def test_fine_patterns_get_small_neighbourhoods():
    rng = np.random.default_rng(0)
    points = rng.random((2000, 2))
    space = space_of(layout(points), 18)
    graph = Graph(space.table(), layout(points), space)

    def chosen(frequency):
        values = np.sin(frequency * points) + rng.normal(0, 0.5, points.shape)
        return Neighborhood.fit(graph, values, np.arange(2000), Settings(), GraphConfig()).size

    assert chosen(60) <= 6
    assert chosen(3) == 18


def test_ordered_neighbours_lie_along_the_layers():
    points = np.random.default_rng(0).random((1500, 2))
    units = np.arange(1500)
    candidates = space_of(layout(points), 54).nearest(units, 54)
    along = order_along_layers(points, units, candidates, (points[candidates, 1] - points[:, [1]]) ** 2, 1)[:, :18]
    width, height = np.abs(points[along] - points[:, None]).mean(axis=(0, 1))
    assert width > 2 * height
