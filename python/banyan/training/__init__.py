"""`banyan train-draft`: makes an EAGLE-3 head for a model.

The head is one decoder layer with the model's attention shape. It reads the states that enter layers 2, L / 2 and
L - 3, and has the options `fc_norm` and `norm_output`. Its output rows are the model's own, frozen.

The model runs beside it as the teacher, so no hidden states are stored. The loss is the cross-entropy to the model's
distribution on answer tokens, over three drafts in a row, weighted 1, 0.8 and 0.64. Muon trains the matrices, and AdamW
the norms. Duplicate samples are dropped, and so are answers that loop.
"""
