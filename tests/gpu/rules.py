"""Each kind of rule, for the layers "0" and "2" of `tests.models.mlp`."""

import torchsparse_ext as tsx

BOTH = r"^[02]$"


def quantize(bits=4, **options):
    return tsx.Quantize("0", bits, group_size=16, **options)


TRAINED = {
    "magnitude": [tsx.Prune(BOTH, 0.5, scope="global")],
    "movement in blocks": [tsx.Prune("0", 0.5, criterion="movement", pattern="4x4")],
    "pst": [tsx.Prune("0", 0.5, criterion="pst"), quantize()],
    "snip in 2:4": [tsx.Prune("0", criterion="snip_momentum", pattern="2:4")],
    "rows": [tsx.Prune("0", 0.5, pattern=tsx.Rows()), tsx.Quantize("2", 4, group_size=16)],
    "learned rows": [tsx.Prune("0", 0.5, pattern="rows", criterion="movement")],
    "stochastic": [quantize(rounding="stochastic")],
    "full range": [quantize(3, grid="full_range")],
    "ternary": [quantize(2)],
    "blended": [quantize(symmetric=False, blend=5)],
    "activations": [quantize(), tsx.QuantizeActivations("2")],
    "static activations": [quantize(), tsx.QuantizeActivations("0", static=True)],
}

CALIBRATED = {
    "wanda": [tsx.Prune(BOTH, 0.5, criterion="wanda", scope="global")],
    "sparsegpt and gptq": [
        tsx.Prune(BOTH, criterion="sparsegpt", pattern="2:4"),
        tsx.Quantize(BOTH, 4, group_size=16, rounding="gptq"),
    ],
    "refit": [
        tsx.Prune(BOTH, 0.5, criterion="refit"),
        tsx.Quantize(BOTH, 4, group_size=16, rounding="refit", grid="full_range"),
        tsx.QuantizeActivations("2", static=True),
    ],
    "refit rounding": [tsx.Quantize(BOTH, 4, group_size=16, rounding="refit", grid="full_range")],
    "refit rows": [
        tsx.Prune("0", 0.5, criterion="refit", pattern="rows"),
        tsx.Quantize("2", 4, group_size=16, rounding="refit", symmetric=False),
    ],
}
