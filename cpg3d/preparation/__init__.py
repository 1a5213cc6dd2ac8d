"""Offline training of the retriever, matcher and segmenter, and ranking of priors."""
