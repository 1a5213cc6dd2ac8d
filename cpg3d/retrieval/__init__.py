"""Run-time retrieval: the bank of shapes, embeddings, search and matching. `cpg3d.preparation` fits them."""
