"""Recurrent layers over ragged rows, whose extents and states are read on the device.

Short rows take one kernel, in `decode`. Long rows take four: `conv`, the two of `chunked`, and `norm`. `run` launches
them. Gated DeltaNet and Mamba-2 share them all but the norm, and `LayerSizes.delta_rule` tells the two apart.
"""
