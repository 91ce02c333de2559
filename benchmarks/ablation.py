"""The paper's ablation on a small network. Trains each variant for equal steps on three seeds, and prints a table.

    python benchmarks/ablation.py MANIFEST... --out DIR

Run it again to continue.
"""

from study import Variant, main

SMALL = {"backbone": "mobilenetv4_conv_small.e2400_r224_in1k", "width": 32, "crop": 128, "steps": 300}
PLAIN = SMALL | {"object_pooling": False, "object_edges": False, "voting": False}
PAPER = PLAIN | {"object_loss": 1.0, "boundary_loss": 0.1}
VARIANTS = {
    "none": Variant("No priors", PLAIN | {"fusion": "none"}),
    "acmf": Variant("ACMF", PLAIN, "paper"),
    "obj": Variant("ACMF and Lobj", PAPER | {"boundary_loss": 0}, "paper"),
    "bdy": Variant("ACMF and Lbdy", PAPER | {"object_loss": 0}, "paper"),
    "paper": Variant("ACMF and both losses: the paper's method", PAPER, "paper"),
    "independent": Variant("The same with independent SSP", PAPER | {"ssp": "independent"}, "paper"),
    "concat": Variant("The same with concat in place of ACMF", PAPER | {"fusion": "concat"}, "paper"),
}

if __name__ == "__main__":
    main({f"small-{name}": variant for name, variant in VARIANTS.items()}, __doc__)
