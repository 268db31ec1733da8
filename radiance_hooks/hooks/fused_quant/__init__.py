"""`fused_quant`: the producers of activations also quantise them for the linear that comes next.

After loading, `plan` decides layer by layer and leaves a producer from `sites` on each module that
qualifies. The wrappers in `seams` call it, and fall through to stock where there is none.
"""
