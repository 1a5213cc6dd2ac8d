import pytest
import torch

from cpg3d.preparation.index_training import fit_index
from cpg3d.retrieval.search import search_exact


@pytest.mark.parametrize("seed", range(5))
def test_index_probes_more_cells_when_too_many_shapes_are_excluded(seed):
    torch.manual_seed(seed)
    top_k = 7
    embeddings = torch.randn(700, 8).half()
    queries = torch.randn(30, 8)
    index = fit_index([embeddings], queries, seed)
    index.set_shapes([embeddings], index.assign_cells([embeddings]))
    index.probes.fill_(1)
    # Exactly `top_k` random shapes remain for each query.
    excluded = torch.rand(30, 700).argsort() >= top_k
    expected = search_exact(queries, embeddings.float(), top_k, excluded)
    torch.testing.assert_close(index.search_cells(queries, top_k, excluded), expected)
