"""The forgetting study of Goodfellow et al. (2014), at a scale that suits a CPU."""
