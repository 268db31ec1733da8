"""The GEMMs, dense and grouped, each portable and for Hopper. A format in `formats` tells them how to read its weights.

Only `mxfp4` and `w4a16` name formats. They hold the ops that the manual shows at those places.
"""
