"""Pairwise reductions over units, with closed-form gradients.

Every kernel accepts a float32 or float64 (samples, units) tensor, and none allocates a samples x units x units tensor.
In this package, h is the features and S is the (units, units) matrix of kernel values averaged over the samples.
"""
