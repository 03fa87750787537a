"""`banyan train-draft`: makes an EAGLE-3 head for a model."""
